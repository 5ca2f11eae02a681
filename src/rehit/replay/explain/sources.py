"""The requests to explain: from files, and the nearest one in a store."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from itertools import islice

import msgspec

from rehit.core.entry import ANONYMOUS, Entry, Selector
from rehit.core.errors import InputError
from rehit.files.reading import read_rows
from rehit.files.source import StrPath
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.reply.answers import stored_answer
from rehit.protocols.base import Resemblance
from rehit.protocols.json_text import dumps
from rehit.protocols.registry import find_api, guess_api
from rehit.protocols.text import TextApi
from rehit.replay.explain.comparison import Explanation, compare
from rehit.replay.formats import Logged, requests_in
from rehit.replay.keying import Keyed, Keyer
from rehit.stores.tiered.store import TieredStore

MAX_SEARCHED = 20_000  # only this many of the newest entries are searched

_EDGE_CHARS = 2000  # nearness is judged by this much of each end of a prompt
_FORM = (
    "This request is stored, but in another form (a stream or a plain reply, with or without usage), and "
    "converting that answer would lose something. Each form misses once, and then has an entry of its own."
)


def read_one(path: StrPath) -> Logged:
    """Reads a file's one request. A bare body gets no path, and any other row is read as in a replay."""
    rows = list(islice(read_rows(path), 2))
    if len(rows) != 1:
        raise InputError(f"{path} must hold one request, and holds {'several' if rows else 'none'}")
    (row,) = rows
    if "messages" in row.fields or ("model" in row.fields and row.fields.keys() & {"prompt", "input"}):
        return Logged("", dumps(row.fields), row=row)
    requests = requests_in(row)
    if len(requests) != 1 or not isinstance(requests[0], Logged) or requests[0].bypass:
        raise row.error("this does not hold the body of one request")
    return requests[0]


def stored_request(entry: Entry) -> Logged | None:
    path = entry.meta.get("path")
    if not entry.request or not isinstance(path, str):
        return None
    headers = {"rehit-namespace": entry.namespace} if entry.namespace else {}
    # The request was stored, so it had a sample number or a TTL if it needed one.
    headers |= {"rehit-sample": "1", "rehit-ttl": "never"}
    answer = stored_answer(entry)
    usage = answer.usage if answer else None
    return Logged(path, entry.request, headers, entry.tenant, entry.created_at, usage=usage)


def stored_headers(entry: Entry, options: PipelineOptions) -> dict[str, str]:
    """The hashes of the unknown headers that the entry's request had, and that still count."""
    hashes = entry.meta.get("headers", {})
    return {name: value for name, value in hashes.items() if not is_ignored_header(name, options)}


def is_ignored_header(name: str, options: PipelineOptions) -> bool:
    return any(fnmatchcase(name, rule.header.lower()) for rule in options.ignore)


def explain_pair(one: Logged, other: Logged, options: PipelineOptions, path: str = "") -> Explanation:
    keyer = Keyer(options)
    return compare(
        _keyed(keyer, one, path or _path_beside(one, other)),
        _keyed(keyer, other, path or _path_beside(other, one)),
        options.ignore,
    )


def _path_beside(logged: Logged, other: Logged) -> str:
    """Guesses a bare body's route, preferring the other request's route if the body fits that route."""
    own = _guessed_path(logged)
    if other.path:
        return other.path if _fits(logged, other.path) else own
    fields = other.row.fields if other.row else {}
    api = guess_api(fields)
    is_distinct = api.recognises(fields) is Resemblance.DISTINCT
    return api.usual_path if is_distinct and _fits(logged, api.usual_path) else own


def _guessed_path(logged: Logged) -> str:
    return guess_api(logged.row.fields if logged.row else {}).usual_path


def _fits(logged: Logged, path: str) -> bool:
    api = find_api("POST", path, logged.body)
    return bool(api and logged.row and api.prompt_field in logged.row.fields)


def explain_miss(
    missed: Logged,
    store: TieredStore,
    options: PipelineOptions,
    path: str = "",
    own_key: str = "",
    own_tenant_only: bool = False,
) -> Explanation:
    """A is the missed request, and B the stored one that is nearest to it, other than `own_key`."""
    keyer = Keyer(options, store.secret)
    has_path = bool(path or missed.path)
    one = _keyed(keyer, missed, path or _guessed_path(missed))
    if one.bypass:
        return Explanation(same_key=False, summary=f"This request is never cached ({one.bypass}).")
    if own_key and (own := store.get(own_key)):
        if other_form := _other_form(store, own):
            return Explanation(same_key=True, summary=_FORM, nearest_key=other_form.key)
        one = one.with_unknown_headers(stored_headers(own, options))
    words = _words(one)
    candidates = _stored(store, keyer, one, own_key)
    if own_tenant_only:
        candidates = (pair for pair in candidates if pair[0].tenant == missed.tenant)
    nearest = max(candidates, key=lambda pair: _nearness(one, words, *pair), default=None)
    if nearest is None:
        summary = "The store holds no request to compare with: it is empty, or keeps only answers."
        return Explanation(same_key=False, summary=summary)
    entry, other = nearest
    if own_key or one.context.unknown_headers:
        other = other.with_unknown_headers(stored_headers(entry, options))
    # A bare body has no route or tenant, so assume the entry's.
    if not has_path:
        one = _keyed(keyer, missed, entry.meta["path"])
    if one.tenant == ANONYMOUS and not missed.tenant:
        one = one._replace(tenant=entry.tenant)
    if one.context.address.partition("?")[0].partition("\n")[0] == other.context.address:
        other = other._replace(context=msgspec.structs.replace(other.context, address=one.context.address))
    explanation = compare(one, other, options.ignore)
    explanation.nearest_key = entry.key
    if explanation.same_key:
        answer = stored_answer(entry)
        lacks_form = answer is not None and one.api.render(one.query, answer) is None
        explanation.summary = _FORM if lacks_form else _why_stored_yet_missed(entry, store.clock())
    return explanation


def _other_form(store: TieredStore, own: Entry) -> Entry | None:
    """An entry for the same request in another form. A copy in a group's pool has another tenant."""
    family = store.scan(Selector(key=own.parent or own.key, layer=own.layer, tenant=own.tenant))
    return next((entry for entry in family if entry.key != own.key), None)


def _keyed(keyer: Keyer, logged: Logged, path: str) -> Keyed:
    logged = msgspec.structs.replace(logged, path=logged.path or path)
    keyed = keyer.read(logged)
    if keyed is None:
        raise logged.error(f"rehit does not cache {logged.path.partition('?')[0]}")
    return keyed


def _stored(store: TieredStore, keyer: Keyer, one: Keyed, own_key: str) -> Iterator[tuple[Entry, Keyed]]:
    for entry in islice(store.scan(Selector(layer=one.api.layer)), MAX_SEARCHED):
        logged = None if own_key and own_key in (entry.key, entry.parent) else stored_request(entry)
        if logged is not None:
            logged.headers = one.context.headers | logged.headers  # an entry does not keep its headers
            with suppress(InputError):
                if keyed := keyer.read(logged):
                    yield entry, keyed


def _words(keyed: Keyed) -> tuple[set[str], set[str]]:
    """Returns the words of the last turn, and the words of the whole request."""
    segments = keyed.api.prefix(keyed.query) if isinstance(keyed.api, TextApi) else []
    identity = keyed.query.identity.decode(errors="replace").replace('"', " ")
    texts = segments[-1].text if segments else "", identity
    last, whole = (set(f"{text[:_EDGE_CHARS]} {text[-_EDGE_CHARS:]}".casefold().split()) for text in texts)
    return last, whole


def _nearness(one: Keyed, words: tuple[set[str], set[str]], entry: Entry, other: Keyed) -> tuple[float, ...]:
    pairs = zip(words, _words(other), strict=True)
    likeness = sum(len(own & theirs) / max(len(own | theirs), 1) for own, theirs in pairs)
    in_scope = (entry.tenant == one.tenant) + (entry.namespace == one.context.scope.namespace)
    return one.query.canonical == other.query.canonical, likeness, in_scope, entry.created_at


def _why_stored_yet_missed(entry: Entry, now: float) -> str:
    if not entry.is_fresh(now):
        ended = datetime.fromtimestamp(entry.fresh_until, UTC).isoformat(" ", "seconds")
        return f"This request is stored, but expired at {ended}. A longer --ttl or Rehit-TTL would keep it."
    return (
        f"This request is stored and fresh, for the tenant {entry.tenant}. If it missed, it was not stored "
        "yet, or it came with another credential, Rehit-Sample, version header, query or upstream, or with "
        "Cache-Control: no-cache."
    )
