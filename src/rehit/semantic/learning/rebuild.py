"""Rebuilds a tenant's learner by replaying its most recent records.

Each label uses only the records that came before it, as in live traffic. So the risk model sees no evidence
that a real look-up would lack.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rehit.semantic.learning.learner import TRAINING_RECORDS, Learner
from rehit.semantic.learning.wording import WordingModel, fit_wording
from rehit.semantic.records import Record

_BATCH = 2000


class Grouping(NamedTuple):
    wording: WordingModel | None
    groups: dict[str, str]  # record key -> group name; empty unless the wording varies
    ignoring_facts: set[str]  # the groups in which differing figures do not make another answer


def regroup(records: Sequence[Record], scaled: Callable[[float], float]) -> Grouping:
    """Fits the wording model and names the resulting groups. `records` must be oldest first."""
    wording, clusters = fit_wording([record for record in records[-TRAINING_RECORDS:] if record.gist], scaled)
    grouping, taken = Grouping(wording, {}, set()), set()
    for members, ignores_facts in sorted(clusters, key=lambda cluster: -len(cluster.members)):
        # A group keeps its old name where possible, since older records refer to that name.
        context, known = members[0].context, Counter(member.group or member.digest for member in members)
        name = next((name for name, _ in known.most_common() if (context, name) not in taken), members[0].key)
        taken.add((context, name))
        grouping.groups.update((member.key, name) for member in members)
        if ignores_facts:
            grouping.ignoring_facts.add(name)
    return grouping


def replay(records: Sequence[Record], scaled: Callable[[float], float], grouping: Grouping) -> Learner:
    learner = Learner(scaled, grouping.wording, grouping.ignoring_facts)
    older = records[:-TRAINING_RECORDS]
    for start in range(0, len(older), _BATCH):
        learner.add_without_labels(older[start : start + _BATCH])
    for record in records[-TRAINING_RECORDS:]:
        learner.add(record, grouping.groups.get(record.key, ""), is_replay=True)
    return learner
