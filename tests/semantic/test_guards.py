import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rehit.semantic.guards.echoes import is_for_another
from rehit.semantic.guards.vetoes import veto

LINES = (
    (Path(__file__).parents[2] / "benchmarks/semantic/look-alikes.txt").read_text("utf-8").splitlines()[1:]
)
PAIRS = [re.split(r" ([=!]) (?!.* [=!] )", line) for line in LINES]


@pytest.mark.parametrize(
    ("one", "other", "kind"),
    [
        ("Lock my card", "How would I unlock this card?", "opposite"),
        ("12 x 3", "12 x 8", "number"),
        ("What is 9 - 4?", "What is 4 - 9?", "order"),
        ("Is -5 greater than zero?", "Is 5 greater than zero?", "number"),
        ("Is –5 greater than zero?", "Is 5 greater than zero?", "number"),
        ("What is (2+3)*4?", "What is 2+(3*4)?", "number"),
        ("Expand (a + b) * c", "Expand a + b * c", "number"),
        ("Which primes are < 7?", "Which primes are ≤ 7?", "number"),
        ("Write 10⁶ in words", "Write 106 in words", "number"),
        ("Convert 5 Mb to bytes", "Convert 5 MB to bytes", "identifier"),
        ("How much is 6' in cm?", 'How much is 6" in cm?', "word"),
        ("What is f'(x)?", "What is f(x)?", "word"),
        ("Name twenty-one rivers", "Name twenty rivers", "number"),
        ("Trains from Ghent to Liège", "Is there a train to Ghent from Liège?", "order"),
        ("Which nuts are safe for dogs?", "Tell me the nuts that aren't safe for dogs", "negation"),
        ("What does tar -x do?", "Explain tar -X", "identifier"),
        ("Do you open on Friday?", "are you open saturday", "date"),
        ("Tell me about Mercury", "What do you know of Freddie Mercury?", "name"),
        ("what language is spoken in germany", "what do they speak in austria", "name"),
        ("do you ship to gdansk", "is there delivery to tartu?", "name"),
        ("When was tea discovered?", "Where was tea first discovered?", "kind"),
        ("What is a primary key?", "What is a foreign key?", "word"),
    ],
)
def test_each_kind_of_difference_is_vetoed_both_ways(one, other, kind):
    assert veto(one, other).kind == veto(other, one).kind == kind


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Name twenty-one rivers", "List 21 rivers"),
        ("Convert 1,000 kg to pounds", "How many lbs are 1000 kilograms?"),
        ("What is (2+3)*4?", "what's (2 + 3) × 4"),
        ("Can I pay (by card) in 2–3 days?", "Can I pay by card in 2-3 days?"),
        ("Compare tea and coffee", "Compare coffee and tea"),
        ("What is AI?", "Explain artificial intelligence"),
        ("WHERE IS MY ORDER", "where is my order?"),
        ("What’s the colour of Mars?", "What is the color of Mars?"),
    ],
)
def test_other_ways_to_write_one_question_pass(one, other):
    assert veto(one, other) is veto(other, one) is None


def test_most_look_alikes_are_vetoed_and_most_paraphrases_are_not():
    vetoed = {sign: [bool(veto(a, b)) for a, its, b in PAIRS if its == sign] for sign in "!="}
    assert sum(vetoed["!"]) >= 0.95 * len(vetoed["!"])
    assert sum(vetoed["="]) <= 0.15 * len(vetoed["="])


def test_a_follow_up_may_repeat_the_earlier_turn_but_not_pick_another_part_of_it():
    assert veto("when was it signed", "when was the Magna Carta signed", "What is the Magna Carta?") is None
    assert veto("How big is Paris?", "How big is Rome?", "Compare Paris and Rome") is not None


@pytest.mark.parametrize(
    ("own", "answer", "other", "paraphrase"),
    [
        ("Where is order 4471?", "Order #4471 has left.", "Where is my order?", "track 4471"),
        ("refund 1200 dollars", "We sent $1,200.", "refund 120 dollars", "I want $1,200 back"),
        ("cancel order4471", "Order 004471 is cancelled.", "cancel order 9083", "drop order 4471"),
        ("get bills from okafor", "The bills of Mr. Okafor follow.", "get my bills", "Okafor's bills?"),
        ("is Zorblax down", "zorblax is up", "is it down", "zorblax status"),
        ("close my gold account", "Your gold account is closed.", "close my account", "end the Gold plan"),
        ("do you ship to gdansk", "we ship to gdansk", "do you ship to tartu", "delivery for gdansk?"),
        ("mail it to a@b.org", "Sent to a@b.org.", "mail it to c@b.org", "send it to A@b.org"),
    ],
)
def test_an_answer_that_repeats_a_detail_of_its_question_needs_that_detail(own, answer, other, paraphrase):
    assert is_for_another(other, own, answer)
    assert not is_for_another(paraphrase, own, answer)


def test_details_that_the_answer_adds_or_leaves_out_bind_it_to_nothing():
    assert not is_for_another("Where is my parcel?", "Where is order 4471?", "See Tracking within 3 days.")


@given(st.text(max_size=60), st.text(max_size=60))
def test_any_text_is_read_and_matches_itself(one, other):
    veto(one, other, earlier=other)
    assert veto(one, one) is None
    assert not is_for_another(one, one, other + one)
