"""Made-up traffic for a hotel's help desk, and a quick embedder that suits it."""

import itertools
import random
import re
import zlib

import numpy as np

TOPICS = {
    "parking": ("parking garage", "car park", "valet parking"),
    "breakfast": ("breakfast buffet", "breakfast room", "breakfast menu"),
    "pool": ("swimming pool", "pool deck", "rooftop pool"),
    "gym": ("fitness gym", "gym equipment", "gym floor"),
    "laundry": ("laundry service", "guest laundry", "laundry bags"),
    "shuttle": ("airport shuttle", "shuttle bus", "shuttle van"),
}
FRAMES = (
    "Tell me about the {}.",
    "I have a question about the {}.",
    "Can you give me details on your {}?",
    "What should I know about the {}?",
    "Please describe the {}.",
    "Some information on the {} would help.",
    "I am curious about your {}.",
    "Could you explain the {}?",
)
OPENINGS = ("", "Hi! ", "Hello. ", "Hey, ", "Hello there. ", "Hi there! ")
ANSWERS = {
    "parking": "Cars go in the underground garage, where a valet takes your keys.",
    "breakfast": "A buffet with eggs, fruit and pastries is served each morning.",
    "pool": "The heated pool is on the roof, and towels are provided.",
    "gym": "Treadmills and weights are in the basement fitness studio.",
    "laundry": "Leave clothes in the linen bag and housekeeping washes them overnight.",
    "shuttle": "A minibus leaves the lobby for the airport terminals all day.",
}


def questions(count, seed=0):
    """Distinct pairs of a question and its topic."""
    every = [
        (opening + frame.format(name), topic)
        for (topic, names), frame, opening in itertools.product(TOPICS.items(), FRAMES, OPENINGS)
        for name in names
    ]
    return random.Random(seed).sample(every, count)


def topic_of(question):
    return next((topic for topic, names in TOPICS.items() if any(name in question for name in names)), None)


def canned(question):
    return ANSWERS.get(topic_of(question), f"No page covers: {question}")


def varied(question):
    """Another text for every question."""
    chance = random.Random(question)
    words = [word for word in canned(question).split() if chance.random() > 0.15]
    filler = chance.choices(("Do ask again.", "We hope that helps.", "Enjoy your stay.", "Bye now."), k=8)
    return " ".join([*words, *filler])


_LIGHT = set(re.findall(r"\w+", " ".join(FRAMES + OPENINGS).lower()))


def word_vectors(texts, salt=0):
    """Texts are close when they share words, and the frames' words count for little."""
    vectors = np.zeros((len(texts), 96), dtype=np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        for word in re.findall(r"\w+", text.lower()):
            direction = np.random.default_rng(zlib.crc32(word.encode()) + salt).standard_normal(96)
            vector += direction * (0.2 if word in _LIGHT else 1.5 if word in TOPICS else 1)
    return vectors
