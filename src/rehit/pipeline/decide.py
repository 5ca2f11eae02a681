"""The one function that decides whether an entry may answer a request. It does no I/O.

The fast path, the full path, per-input APIs and replay all call `decide`, so they cannot disagree.
"""

from typing import Literal

from msgspec import Struct

from rehit.core.entry import Entry
from rehit.core.reasons import Reason
from rehit.pipeline.request.reader import KeyedRequest

MAX_ENTRY_TAGS = 1000

HitKind = Literal["exact", "stale", "pinned", "semantic"]


class Candidate(Struct, frozen=True, gc=False):
    """An entry that might answer a request, with what this process knows about it."""

    entry: Entry
    is_own: bool = True  # False for an entry of the group's pool, or of another question
    is_readable: bool = True
    is_usable: bool = True  # it gives what the request asks for, such as JSON that fits a schema
    fits_form: bool = True  # it can take the requested form, such as a stream, without loss
    is_current: bool = True  # its model has not been replaced by a new version
    is_credential_good: bool | None = True  # None until the upstream has been asked


class Serve(Struct, frozen=True, gc=False):
    kind: HitKind


class ServeAndRefresh(Serve, frozen=True, gc=False):
    """Serve the entry, and ask the upstream for a new one in the background."""


class Forward(Struct, frozen=True, gc=False):
    """Ask the upstream."""

    reason: Reason
    store_as: str = ""  # the key for the answer; empty if it must not be stored
    may_share: bool = False  # an identical call in flight, here or in another process, may answer instead
    has_fallback: bool = False  # the entry is served as stale if the upstream fails


class Bypass(Struct, frozen=True, gc=False):
    """Ask the upstream, and leave the cache out of it."""

    reason: Reason


class Refuse(Struct, frozen=True, gc=False):
    """There is nothing to serve, and the caller forbids a call to the upstream."""

    reason: Reason


class CheckCredential(Struct, frozen=True, gc=False):
    """Ask the upstream whether the caller's credential works, and then decide again."""


Decision = Serve | Forward | Bypass | Refuse


def decide(request: KeyedRequest, candidate: Candidate | None, now: float) -> Decision | CheckCredential:
    controls = request.context.controls
    if request.bypass:
        return Refuse(request.bypass) if controls.only_if_cached else Bypass(request.bypass)
    if candidate is None or (request.is_sampled and not candidate.entry.pinned):
        return miss(request, Reason.ABSENT)
    if not candidate.is_readable:
        return miss(request, Reason.UNREADABLE)
    if not candidate.is_usable:
        return miss(request, Reason.UNUSABLE)

    # A stale entry is of use only if this request can replace it, so others' entries get no grace.
    entry, is_own = candidate.entry, candidate.is_own
    is_fresh_enough = controls.accepts(entry, now)
    if is_fresh_enough or (is_own and controls.accepts(entry, now, controls.stale_while_revalidate)):
        if reason := _obstacle(request, candidate):
            return miss(request, reason)
        if candidate.is_credential_good is None:
            return CheckCredential()
        kind: HitKind = "pinned" if entry.pinned else "exact" if now < entry.fresh_until else "stale"
        may_refresh = not (is_fresh_enough or controls.only_if_cached or controls.no_store)
        return ServeAndRefresh(kind) if may_refresh else Serve(kind)

    if controls.no_cache:
        return miss(request, Reason.NO_CACHE)
    has_fallback = (
        is_own and controls.accepts(entry, now, controls.stale_if_error) and not _obstacle(request, candidate)
    )
    if has_fallback and candidate.is_credential_good is None:
        return CheckCredential()
    return miss(request, Reason.TOO_OLD if entry.is_fresh(now) else Reason.EXPIRED, has_fallback)


def miss(request: KeyedRequest, reason: Reason, has_fallback: bool = False) -> Forward | Bypass | Refuse:
    """What follows when no entry may be served."""
    controls = request.context.controls
    if controls.only_if_cached:
        return Refuse(reason)
    if request.is_sampled:
        return Bypass(Reason.SAMPLED)
    if controls.no_store:
        return Forward(reason, has_fallback=has_fallback)
    return Forward(reason, request.key, not controls.no_cache, has_fallback)


def _obstacle(request: KeyedRequest, candidate: Candidate) -> Reason | None:
    """Why an entry of an acceptable age still may not be served."""
    entry = candidate.entry
    if not candidate.is_current:
        return Reason.RETIRED
    # A full entry cannot take this request's tags, so a purge by them would miss it.
    is_full = len(entry.tags) >= MAX_ENTRY_TAGS and not entry.pinned
    if is_full and not set(entry.tags).issuperset(request.scope.tags):
        return Reason.TAGS
    if candidate.is_credential_good is False:
        return Reason.CREDENTIAL
    return None if candidate.fits_form else Reason.FORM
