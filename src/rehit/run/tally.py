"""What one run asked for and saved."""

from collections import Counter
from collections.abc import Mapping

from rehit.core.counters import Counters, Event, EventRow
from rehit.core.price_list import PriceList
from rehit.core.prices import Price, Usage


class Tally:
    """Adds up one run's own calls. A store's numbers also cover every other process that uses it."""

    def __init__(self) -> None:
        self.num_calls = self.num_hits = 0
        self.refusals: list[str] = []  # what each unrecorded call of an offline run was told
        self._savings: Counter[tuple[str, str, Usage]] = Counter()

    def follow(self, counters: Counters) -> None:
        def add_event(event: EventRow) -> None:
            counters.events.append(event)
            kind, _, model, version, _, usage, _, _ = event
            if kind in (Event.HIT, Event.SAVED):
                self.note_saving(model, version, usage, is_hit=kind == Event.HIT)

        counters.add_event = add_event

    def note_saving(self, model: str, version: str, usage: Usage | None, is_hit: bool = True) -> None:
        self.num_hits += is_hit
        if usage is not None:
            self._savings[model, version, usage] += 1

    def summary(self, prices: Mapping[str, Price]) -> str:
        price_list = PriceList(prices)
        costs = [(price_list.cost(*saving), count) for saving, count in self._savings.items()]
        money = sum(cost * count for cost, count in costs if cost)
        tokens = sum(usage.total * count for (_, _, usage), count in self._savings.items())
        amount = f"${money:,.2f}" if money >= 0.1 or not money else f"${money:.6f}".rstrip("0")
        saved = f"{amount} saved ({tokens:,} tokens)"
        if any(cost is None for cost, _ in costs):
            saved = f"at least {saved}" if money else f"{tokens:,} tokens saved (price unknown)"
        return f"{_counted(self.num_calls, 'call')}, {_counted(self.num_hits, 'hit')}, {saved}"


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
