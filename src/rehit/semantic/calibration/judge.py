"""Measures how often a judge passes a wrong answer, and how often it fails a right one."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rehit.core.counters import Counters
from rehit.core.entry import Scope
from rehit.core.errors import ConfigError, InputError, RehitError
from rehit.files.reading import TableOptions, parse_rows
from rehit.files.rows import Row
from rehit.pipeline.exchange import Call, Request, ServiceSelector, Upstream, UpstreamError
from rehit.protocols.registry import APIS, find_api
from rehit.protocols.text import TextApi
from rehit.semantic.interval import error_interval
from rehit.semantic.judging.function import FunctionJudge
from rehit.semantic.judging.model import BACKGROUND_SECONDS
from rehit.semantic.judging.prompt import prompt_for, verdict_in
from rehit.semantic.options import upstream_model
from rehit.semantic.pairs import COLUMNS, pair_in
from rehit.semantic.upstream_calls import UpstreamCalls

_ANSWER_COLUMNS = {"answer": ("answer a", "answer1", "stored answer"), "answer b": ("answer2", "new answer")}
_AT_ONCE = 4


class Case(NamedTuple):
    stored: str
    asked: str
    same: bool
    stored_answer: str  # empty if the file has none
    new_answer: str


class ErrorRates(NamedTuple):
    wrong_pairs: int
    passed_wrong: int
    false_yes: float
    false_yes_interval: tuple[float, float]
    right_pairs: int
    failed_right: int  # a reply without a clear verdict counts, since it is a miss too
    false_no: float
    false_no_interval: tuple[float, float]
    unclear: int


def read_cases(path: Path, table: TableOptions) -> list[Case]:
    def case_in(row: Row) -> Case:
        return Case(*pair_in(row), *(row.text(name) if row.has(name) else "" for name in _ANSWER_COLUMNS))

    cases = list(parse_rows(path, case_in, table, COLUMNS, _ANSWER_COLUMNS))
    if len({case.same for case in cases}) < 2:
        raise InputError(f"{path} needs both pairs that are the same and pairs that are not")
    return cases


def error_rates(verdicts: Sequence[tuple[bool, bool | None]]) -> ErrorRates:
    """Each item is a pair's label and the judge's verdict on it."""
    passed = [verdict is True for same, verdict in verdicts if not same]
    failed = [verdict is not True for same, verdict in verdicts if same]

    def rate(errors: list[bool]) -> tuple[int, int, float, tuple[float, float]]:
        return len(errors), sum(errors), sum(errors) / len(errors), error_interval(sum(errors), len(errors))

    return ErrorRates(*rate(passed), *rate(failed), sum(verdict is None for _, verdict in verdicts))


def chat_call(path: str | None) -> Call:
    """Stands in for a client's request to this route, or to the most common chat API."""
    path = path or next(api for api in APIS if isinstance(api, TextApi)).usual_path
    api = find_api("POST", path)
    if not isinstance(api, TextApi) or not api.is_chat:
        raise ConfigError(f"{path} is not the route of a chat API that rehit knows")
    named = (("content-type", "application/json"), *api.required_headers)
    headers = [(name.encode(), value.encode()) for name, value in named]
    route, _, query_string = path.partition("?")
    return Call(Request("POST", route, query_string, headers, b""), Scope(), api)


@dataclass
class JudgeTrial:
    """Puts labelled pairs before a judge as the cache would. `model` writes the answers that a file lacks."""

    judge: str
    model: str
    call: Call  # says which API to use, and with which headers
    services: Upstream | ServiceSelector | None

    async def run(self, cases: Sequence[Case], advance: Callable[[], None]) -> ErrorRates:
        function = None if upstream_model(self.judge) else FunctionJudge(self.judge)
        waiting, verdicts = iter(cases), list[tuple[bool, bool | None]]()

        async def work() -> None:
            for case in waiting:
                verdicts.append((case.same, await self._verdict(case, function)))
                advance()

        try:
            await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
        except (UpstreamError, TimeoutError) as error:
            cause = str(error) or f"no reply came in {BACKGROUND_SECONDS:.0f} s"
            raise RehitError(f"Stopped after {len(verdicts)} pairs: {cause}") from error
        return error_rates(verdicts)

    async def _verdict(self, case: Case, function: FunctionJudge | None) -> bool | None:
        stored = case.stored_answer or await self._ask(self.model, case.stored)
        if function is None:
            return verdict_in(await self._ask(upstream_model(self.judge), prompt_for(case.asked, stored)))
        return await function.is_same(
            case.asked, stored, case.new_answer or await self._ask(self.model, case.asked)
        )

    async def _ask(self, model: str, prompt: str) -> str:
        if self.services is None:
            raise ConfigError("Name the service to ask with --upstream")
        if not model:
            raise ConfigError(
                "A judge function needs the columns answer and answer b, or a --model to write them"
            )
        upstream = self.services
        if isinstance(upstream, ServiceSelector):
            upstream = upstream.choose(self.call.request, model)
        reply, _ = await UpstreamCalls(Counters(), {}).ask(
            self.call, upstream, model, prompt, BACKGROUND_SECONDS
        )
        return reply
