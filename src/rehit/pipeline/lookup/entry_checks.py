"""Gathers what `decide` needs to know about an entry."""

import msgspec

from rehit.core.entry import Entry
from rehit.pipeline.decide import Candidate, CheckCredential, Decision, decide
from rehit.pipeline.lookup.credential_check import CredentialCheck
from rehit.pipeline.lookup.versions import Versions
from rehit.pipeline.request.reader import KeyedRequest
from rehit.pipeline.request.state import RequestState
from rehit.stores.tiered.store import TieredStore


class EntryChecks:
    """Describes entries to `decide`, and checks a credential with the upstream when `decide` asks for it."""

    def __init__(self, store: TieredStore, versions: Versions, credentials: CredentialCheck) -> None:
        self._clock = store.clock
        self._versions = versions
        self._credentials = credentials

    def plain_candidate(self, request: KeyedRequest, entry: Entry, now: float) -> Candidate | None:
        """For the caller's own usable entry, in the requested form. None if more must be read first."""
        if (is_current := self._versions.known(entry)) is None:
            return None
        return Candidate(entry, True, True, True, True, is_current, self._is_good(request, entry, now))

    def _is_good(self, request: KeyedRequest, entry: Entry, now: float) -> bool | None:
        return self._credentials.is_good(request.context, request.service, entry, now) or None

    async def decide(
        self,
        state: RequestState,
        entry: Entry | None,
        *,
        request: KeyedRequest | None = None,
        is_own: bool = True,
        is_readable: bool = True,
        is_usable: bool = True,
        fits_form: bool = True,
    ) -> Decision:
        """Pass `request` to decide under another key than the state's."""
        request, now = request or state.request, self._clock()
        candidate = None
        if entry is not None:
            is_current, is_good = await self._versions.is_current(entry), self._is_good(request, entry, now)
            candidate = Candidate(entry, is_own, is_readable, is_usable, fits_form, is_current, is_good)
        while isinstance(decision := decide(request, candidate, now), CheckCredential):
            assert candidate is not None
            works = await self._credentials.check(
                request.context, state.call, state.upstream, candidate.entry
            )
            candidate = msgspec.structs.replace(candidate, is_credential_good=works)
        return decision
