"""Writes an upstream's answer into a cassette."""

import logging
from contextlib import suppress
from pathlib import Path

from rehit.core.errors import InputError
from rehit.core.reasons import Reason
from rehit.pipeline.exchange import Request
from rehit.pipeline.usability.check import Usability
from rehit.protocols.base import Answer
from rehit.run.cassettes.calls import CallReader, CassetteCall, recorded_answer
from rehit.run.cassettes.cassette import Cassette
from rehit.run.cassettes.folder import CassetteFolder
from rehit.run.cassettes.recording import CASSETTE_VERSION, Recording, replay_of, shown_answer

log = logging.getLogger("rehit")


class Recorder:
    """Decides whether an answer is kept, and which older files it replaces."""

    def __init__(self, reader: CallReader) -> None:
        self._reader, self._usability = reader, Usability()

    async def record(self, cassette: Cassette, call: CassetteCall, request: Request, answer: Answer) -> bool:
        """Returns whether the answer was usable. Never raises: the program gets its answer in any case."""
        api, query, folder, is_usable = call.api, call.query, cassette.folder, True
        try:
            is_usable = not (api and query) or await self._usability.of_answer(api, query, answer)
            may_store = call.keyed is None or call.keyed.scope.may_store
            if may_store and not self._reader.is_excluded(request, call, answer):
                offline_only = call.offline_only if is_usable else Reason.UNUSABLE
                if (replaced := _files_replaced(folder, call, answer, offline_only)) is not None:
                    self._write(folder, call, request, answer, offline_only, replaced)
        except Exception as error:
            log.debug("A call could not be recorded.", exc_info=True)
            cause = error.strerror if isinstance(error, OSError) else type(error).__name__
            cassette.problems[f"a call could not be recorded in {folder.path}: {cause}"] = None
        return is_usable

    def close(self) -> None:
        self._usability.close()

    def _write(
        self,
        folder: CassetteFolder,
        call: CassetteCall,
        request: Request,
        answer: Answer,
        offline_only: str,
        replaced: list[Path],
    ) -> None:
        shown, secrets = call.shown(), self._reader.secrets_in(request)
        recording = Recording(
            rehit_cassette=CASSETTE_VERSION,
            request=shown,
            answer=shown_answer(call.api, answer),
            replay=replay_of(answer, bool(call.query and call.query.stream), str(offline_only)),
        )
        prompt = shown.get("prompt")
        title = str(next(iter(prompt[-1].values()))) if prompt else call.route.rpartition("/")[2]
        is_secret = any(secret in title for secret in secrets)
        folder.add(call.key, "" if is_secret else title, recording.text(secrets), replaced)


def _files_replaced(
    folder: CassetteFolder, call: CassetteCall, answer: Answer, offline_only: str
) -> list[Path] | None:
    """None if an older file stays. A call that is made on every run must not rewrite its file each time."""
    replaced = []
    for file in folder.files_for(call.key):
        with suppress(InputError):
            was_offline_only, old = recorded_answer(file, call)
            if old.form == answer.form:
                is_first_usable = was_offline_only == Reason.UNUSABLE and offline_only != Reason.UNUSABLE
                if offline_only and not is_first_usable:
                    return None
                replaced.append(file)
    return replaced
