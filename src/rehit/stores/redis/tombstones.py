"""The purges that this process knows of, by label.

Redis replicates and saves behind its writes, so a failover or a restart can undo a purge. Every read is
checked against this list, and the list is written back to a server that has lost it.
"""

from rehit.stores.changes.tombstones import REMEMBER_SECONDS


class LabelTombstones:
    """Tells whether a recent purge matches an entry, given only the hashed labels."""

    def __init__(self) -> None:
        self.times: dict[str, float] = {}  # by a purge's terms
        self.latest = float("-inf")
        self._by_first_term: dict[str, tuple[str, ...]] = {}

    def add(self, terms: str, at: float) -> None:
        if terms not in self.times:
            first = terms.partition(" ")[0]
            self._by_first_term[first] = (*self._by_first_term.get(first, ()), terms)
        self.times[terms] = max(at, self.times.get(terms, at))
        self.latest = max(self.latest, at)

    def matches(self, labels: str, since: float) -> bool:
        if since >= self.latest:
            return False
        own = set(labels.split())
        return any(
            self.times.get(terms, since) > since and own.issuperset(terms.split())
            for label in ("", *own)
            for terms in self._by_first_term.get(label, ())
        )

    def forget_old(self, now: float) -> None:
        for terms, at in list(self.times.items()):
            if at < now - REMEMBER_SECONDS:
                self.times.pop(terms, None)
                first = terms.partition(" ")[0]
                if others := tuple(other for other in self._by_first_term.pop(first, ()) if other != terms):
                    self._by_first_term[first] = others
