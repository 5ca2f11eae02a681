"""Builds a tenant's learner from its records, by living through the latest of them again.

Each label is taken from what was known before its record, as it would be live, so the risk model sees
no evidence that a real look-up would lack.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from rehit.semantic.learner import STUDIED, Learner
from rehit.semantic.records import Record
from rehit.semantic.wording import TWIN_COSINE, Wording, study_wording

_BATCH = 2000


def regroup(
    records: Sequence[Record], scaled: Callable[[float], float]
) -> tuple[Wording | None, dict[str, str]]:
    """How the latest answers vary, and the group of each by key, where that is not simply its digest."""
    read = [record for record in records[-STUDIED:] if record.gist]
    wording, groups = study_wording(read, scaled(TWIN_COSINE))
    names, taken = {}, set()
    for members in sorted(groups, key=len, reverse=True):
        # A group keeps its name if it can, since older records and other workers know it by that.
        context, known = members[0].context, Counter(member.group for member in members)
        name = next((name for name, _ in known.most_common() if (context, name) not in taken), members[0].key)
        taken.add((context, name))
        names |= {member.key: name for member in members}
    return wording, names


def replay(
    records: Sequence[Record],
    scaled: Callable[[float], float],
    wording: Wording | None,
    groups: dict[str, str],
) -> Learner:
    """`records` are oldest first."""
    learner = Learner(scaled, wording)
    older = records[:-STUDIED]
    for start in range(0, len(older), _BATCH):
        learner.add_unstudied(older[start : start + _BATCH])
    for record in records[-STUDIED:]:
        learner.add(record, groups.get(record.key, ""), is_replay=True)
    return learner
