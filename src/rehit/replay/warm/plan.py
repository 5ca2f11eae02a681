"""Which requests to send: a file's own, and the turns that are likely to follow them."""

import math
from collections import Counter
from collections.abc import Iterator

from rehit.core.entry import ANONYMOUS
from rehit.core.errors import InputError
from rehit.core.prices import find_price
from rehit.files.source import StrPath
from rehit.protocols.base import Answer
from rehit.protocols.json_text import dumps
from rehit.protocols.text import TextApi
from rehit.replay.formats import UNNAMED_MODEL, Logged, read_requests
from rehit.replay.keying import Keyed, Keyer
from rehit.replay.log import MASKED
from rehit.replay.warm.follow_ups import FollowUps
from rehit.replay.warm.options import WarmOptions

_MAX_HELD_BYTES = 1_000_000_000


def plan_requests(path: StrPath, options: WarmOptions, takes_unowned: bool = False) -> list[Logged]:
    """Returns the distinct requests that can be cached, the most frequent first.

    `takes_unowned` also keeps rows that name no tenant, for when `--tenant` is meant for the log of
    follow-ups.
    """
    counts: Counter[str] = Counter()
    requests: dict[str, Logged] = {}
    num_bytes = 0
    for logged, keyed in _cacheable(path, options, takes_unowned):
        if (model := keyed.query.model) == UNNAMED_MODEL:
            raise logged.error("the request names no model. Give one with --model")
        if options.max_money < math.inf and find_price(options.pipeline.prices, model) is None:
            raise InputError(f"--max-money needs a price for {model!r} in the [prices] of --config")
        key = keyed._replace(tenant="").key()
        counts[key] += 1
        if key not in requests:
            requests[key] = Logged(logged.path, logged.body, logged.headers)
            num_bytes += len(logged.body)
            if num_bytes > _MAX_HELD_BYTES:
                raise InputError(f"{path} holds over 1 GB of distinct requests. Split it")
    if not requests:
        whose = f" of the tenant {options.tenant}" if options.tenant not in ("", "all") else ""
        raise InputError(f"{path} holds no request{whose} that rehit would cache")
    return [requests[key] for key, _ in counts.most_common()]


def learn_follow_ups(path: StrPath, options: WarmOptions) -> FollowUps:
    follow_ups = FollowUps()
    for _, keyed in _cacheable(path, options):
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


def _cacheable(
    path: StrPath, options: WarmOptions, takes_unowned: bool = False
) -> Iterator[tuple[Logged, Keyed]]:
    keyer, first_tenant = Keyer(options.pipeline), ""
    for logged in read_requests(path, options.model, encoding=options.encoding):
        if not isinstance(logged, Logged):
            raise logged.row.error("a trace of blocks holds no requests to send")
        is_sendable = not (logged.bypass or logged.failed or MASKED.encode() in logged.body)
        keyed = keyer.read(logged) if is_sendable else None
        if keyed is None or keyed.bypass:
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
