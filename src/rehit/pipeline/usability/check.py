"""Decides whether an answer is usable. New answers are checked before they are stored, and never again."""

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Entry
from rehit.pipeline.usability.schemas import SchemaValidator
from rehit.protocols.base import Answer, Api, ParsedRequest

_MAX_REMEMBERED = 16_384


class Usability:
    """Checks answers against what their requests asked for."""

    def __init__(self) -> None:
        self._schemas = SchemaValidator()
        self._verdicts: BoundedMap[tuple[str, float], bool] = BoundedMap(_MAX_REMEMBERED)

    async def of_answer(self, api: Api, query: ParsedRequest, answer: Answer) -> bool:
        checks = api.schema_checks(query, answer)
        return checks is not None and (not checks or await self._schemas.all_fit(checks))

    async def of_entry(self, api: Api, query: ParsedRequest, entry: Entry, answer: Answer) -> bool:
        """Release 0.1.0 stored answers unchecked, so each process checks those when it first serves them."""
        if (verdict := self.known(entry, answer)) is None:
            verdict = self._verdicts[entry.key, entry.created_at] = await self.of_answer(api, query, answer)
        return verdict

    def known(self, entry: Entry, answer: Answer) -> bool | None:
        """None if the entry has yet to be checked. An operator's pin overrules the check."""
        return answer.is_checked or entry.pinned or self._verdicts.get((entry.key, entry.created_at))

    def close(self) -> None:
        self._schemas.close()
