import random

import pytest

from rehit.semantic.embedders.factory import open_embedder
from rehit.semantic.judging.local import LocalJudge, facts_of
from rehit.semantic.learning.wording import CANNED, fit_wording
from rehit.semantic.records import Record
from rehit.semantic.vectors import packed
from tests.semantic.support import canned, questions, topic_of, varied, word_vectors


@pytest.fixture(scope="module")
def judge():
    return LocalJudge(open_embedder())


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("Your card will arrive within 5 days.", "Expect the card to be delivered in 5 days or less.", True),
        ("The capital of Peru is Lima.", "Sure! The capital of Peru is Lima. Anything else?", True),
        ("Your card will arrive within 5 days.", "Your card will arrive within 15 days.", False),
        ("Yes, pets are welcome in the rooms.", "No, pets are unwelcome in our rooms.", False),
        ("You can return opened items.", "You cannot return opened items.", False),
        ("See our page on card arrival.", "See our page on card linking.", False),
        ("Water the fern weekly.", "The museum shuts at dusk.", False),
    ],
)
def test_two_answers(judge, one, other, is_same):
    assert judge.same(one, other) == judge.same(other, one) == is_same


def test_list_markers_are_no_facts():
    assert facts_of("No, do this:\n1. Boil 1,500 ml.\n**2.** Wait 3.5 min for B12") == (
        "1500",
        "3.5",
        "b12",
        "no",
    )


def test_a_sign_and_a_decimal_comma_are_part_of_a_figure():
    assert facts_of("From -5 or −6 to 1,5, for 2-3 days") == ("-5", "-6", "1,5", "2", "3")


def fitted(answer):
    embedder = open_embedder(word_vectors)
    judge, records = LocalJudge(embedder), []
    for number, (question, _) in enumerate(questions(200)):
        vector, said = packed(embedder.embed([question])[0]), judge.read(answer(question))._asdict()
        where = {"space": embedder.space, "tenant": "", "context": "", "time": number}
        records.append(Record(key=str(number), question=question, vector=vector, **where, **said))
    return fit_wording(records, embedder.scaled)


def with_reference(question):
    return f"{varied(question)} Reference {random.Random(question).randrange(10**6)}."


@pytest.mark.parametrize("answer", [varied, with_reference])
def test_varied_answers_are_grouped_by_what_they_say(answer):
    _, clusters = fitted(answer)
    assert all(len({topic_of(member.question) for member in cluster.members}) == 1 for cluster in clusters)
    assert sum(sorted(len(cluster.members) for cluster in clusters)[-6:]) >= 160


def test_canned_answers_must_be_identical():
    assert fitted(canned) == (CANNED, [])


def test_answers_that_differ_only_by_a_number_are_never_grouped():
    assert fitted(lambda question: f"The result is {random.Random(question).randrange(10**6)}.") == (
        None,
        [],
    )
