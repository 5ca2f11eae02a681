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

    def candidate(
        self,
        request: KeyedRequest,
        entry: Entry,
        now: float,
        is_own: bool,
        is_readable: bool,
        fits_form: bool,
    ) -> Candidate:
        is_credential_good = self._credentials.is_good(request.context, request.service, entry, now) or None
        is_current = self._versions.is_current(entry)
        return Candidate(entry, is_own, is_readable, fits_form, is_current, is_credential_good)

    async def decide(
        self,
        state: RequestState,
        entry: Entry | None,
        *,
        request: KeyedRequest | None = None,
        is_own: bool = True,
        is_readable: bool = True,
        fits_form: bool = True,
    ) -> Decision:
        """Pass `request` to decide under another key than the state's."""
        request, now = request or state.request, self._clock()
        candidate = self.candidate(request, entry, now, is_own, is_readable, fits_form) if entry else None
        while isinstance(decision := decide(request, candidate, now), CheckCredential):
            assert candidate is not None
            works = await self._credentials.check(
                request.context, state.call, state.upstream, candidate.entry
            )
            candidate = msgspec.structs.replace(candidate, is_credential_good=works)
        return decision
