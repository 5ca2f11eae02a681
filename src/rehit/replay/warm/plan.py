"""Which requests to send: a file's own, and the turns that are likely to follow them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from rehit.core.entry import ANONYMOUS
from rehit.core.errors import InputError
from rehit.core.reasons import Reason
from rehit.files.rows import BadRow
from rehit.files.source import StrPath
from rehit.protocols.base import Answer
from rehit.protocols.conversation import Conversation
from rehit.protocols.json_text import dumps
from rehit.protocols.text import TextApi
from rehit.replay.costs import Prices
from rehit.replay.formats import Logged, read_requests
from rehit.replay.keying import Keyed, Keyer
from rehit.replay.log import MASKED
from rehit.replay.rows.bodies import UNNAMED_MODEL
from rehit.replay.warm.options import WarmOptions

_LEFT_OUT: dict[str, str] = {
    Reason.SAMPLED: "with a temperature above 0, which get fresh answers. If the gateway has "
    "--samples shared or --semantic, give --samples shared here too",
    Reason.HEADER: "with an unknown header, of which the log has only a hash. List it in vary_headers, or "
    "in an [[ignore]] rule",
}
_MIN_TIMES = 2  # a follow-up to one question must have followed it this often
_MIN_QUESTIONS = 3  # a general follow-up must have followed this many different questions
_MAX_CHARS = 2000
_MAX_PAIRS = 500_000
_MAX_HELD_BYTES = 1_000_000_000


class FollowUps:
    """Learns from a log what people ask next."""

    def __init__(self) -> None:
        self._after: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._num_questions: Counter[str] = Counter()
        self._general: list[str] | None = None
        self._num_pairs = 0

    def learn(self, conversation: Conversation) -> None:
        follow_up = conversation.question
        asked = [turn.text for turn in conversation.turns if turn.role == "user"]
        if not asked or not 0 < len(follow_up) <= _MAX_CHARS or conversation.is_agent_turn:
            return
        name = _name(asked[-1])
        if follow_up not in self._after.get(name, ()):
            if self._num_pairs >= _MAX_PAIRS:
                return
            self._num_pairs += 1
            self._num_questions[follow_up] += 1
        self._after[name][follow_up] += 1
        self._general = None

    def likely(self, question: str, limit: int) -> list[str]:
        """Returns this question's usual follow-ups, and then general ones such as "Tell me more"."""
        if self._general is None:
            common = self._num_questions.most_common(100)
            self._general = [text for text, count in common if count >= _MIN_QUESTIONS]
        own = self._after.get(_name(question), Counter()).most_common(limit)
        ranked = [text for text, count in own if count >= _MIN_TIMES] + self._general
        return list(dict.fromkeys(ranked))[:limit]


def _name(question: str) -> int:
    return hash(" ".join(question.casefold().split()).rstrip("?.!"))


class Plan(NamedTuple):
    requests: list[Logged]
    left_out: dict[str, int]  # by reason, the rows whose entries no request would find


def plan_requests(path: StrPath, options: WarmOptions, takes_unowned: bool = False) -> Plan:
    """Returns the distinct requests that can be cached, the most frequent first.

    `takes_unowned` also keeps rows that name no tenant, for when `--tenant` is meant for the log of
    follow-ups.
    """
    counts: Counter[str] = Counter()
    requests: dict[str, Logged] = {}
    left_out: Counter[str] = Counter()
    num_bytes, prices = 0, Prices(options.pipeline.prices)
    for logged, keyed in _sendable(path, options, takes_unowned):
        if reason := keyed.bypass or (Reason.HEADER if _has_hidden_headers(logged, keyed) else ""):
            left_out[reason] += 1
            continue
        if (model := keyed.query.model) == UNNAMED_MODEL:
            raise logged.error("the request names no model. Give one with --model")
        if options.max_money < math.inf and prices.price(model) is None:
            raise InputError(f"--max-money needs a price for {model!r} in the [prices] of --config")
        key = keyed._replace(tenant="").key()
        counts[key] += 1
        if key not in requests:
            requests[key] = Logged(logged.path, logged.body, _with_sample(logged, keyed))
            num_bytes += len(logged.body)
            if num_bytes > _MAX_HELD_BYTES:
                raise InputError(f"{path} holds over 1 GB of distinct requests. Split it")
    if not requests:
        whose = f" of the tenant {options.tenant}" if options.tenant not in ("", "all") else ""
        raise InputError(
            f"{path} holds no request{whose} that rehit would cache. {why_left_out(left_out)}".rstrip()
        )
    return Plan([requests[key] for key, _ in counts.most_common()], dict(left_out))


def why_left_out(left_out: dict[str, int]) -> str:
    sentences = (
        f"Left out {count:,} {_LEFT_OUT.get(why, f'never cached ({why})')}."
        for why, count in left_out.items()
    )
    return " ".join(sentences)


def _has_hidden_headers(logged: Logged, keyed: Keyed) -> bool:
    """A recorded log has only a hash of each unknown header, so the request cannot be sent as it was."""
    return bool(keyed.context.unknown_headers and logged.row and "rehit_log" in logged.row.fields)


def _with_sample(logged: Logged, keyed: Keyed) -> dict[str, str]:
    """A run's samples are sent by number, since the run itself has ended or counts on its own."""
    headers = {name: value for name, value in logged.headers.items() if name != "rehit-run"}
    return headers | {"rehit-sample": str(keyed.request.sample)} if keyed.context.controls.run else headers


def learn_follow_ups(path: StrPath, options: WarmOptions) -> FollowUps:
    follow_ups = FollowUps()
    for _, keyed in _sendable(
        path, msgspec.structs.replace(options, table=options.table._replace(chosen={}))
    ):
        if isinstance(keyed.api, TextApi):
            follow_ups.learn(keyed.api.conversation(keyed.query))
    return follow_ups


def likely_next_turns(
    logged: Logged, keyed: Keyed, answer: Answer, follow_ups: FollowUps, limit: int
) -> list[Logged]:
    """Returns the requests that a client is likely to send next, each including the cached answer."""
    api, query = keyed.api, keyed.query
    if not isinstance(api, TextApi) or not api.is_chat or not (text := api.answer_text(answer)):
        return []
    return [
        Logged(logged.path, dumps(api.follow_up_body(query, text, asked)), logged.headers)
        for asked in follow_ups.likely(api.conversation(query).question, limit)
    ]


def _sendable(
    path: StrPath, options: WarmOptions, takes_unowned: bool = False
) -> Iterator[tuple[Logged, Keyed]]:
    keyer, first_tenant = Keyer(options.pipeline), ""
    for logged in read_requests(path, options.model, options.table):
        if not isinstance(logged, Logged):
            raise logged.row.error("a trace of blocks holds no requests to send")
        is_sendable = not (logged.bypass or logged.failed or MASKED.encode() in logged.body)
        try:
            keyed = keyer.read(logged) if is_sendable else None
        except BadRow as error:
            options.table.on_bad(error)
            continue
        if keyed is None:
            continue
        first_tenant = first_tenant or keyed.tenant
        if not options.tenant and keyed.tenant != first_tenant:
            raise logged.error(
                f"the file holds several tenants' requests ({first_tenant}, {keyed.tenant}), and all "
                "would be sent under one credential. Choose with --tenant NAME, or --tenant all"
            )
        is_unowned = not logged.tenant and keyed.tenant == ANONYMOUS
        if options.tenant in ("", "all", keyed.tenant) or (takes_unowned and is_unowned):
            yield logged, keyed
