"""Sends questions to a real `rehit serve`, back to back, in front of an instant upstream."""

import http.client
import json
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.semantic.in_process import Tally, answer_to
from benchmarks.semantic.traffic import Asked, Wording, rows
from tests.support.gateway import Gateway
from tests.support.provider import Provider


class Reply(NamedTuple):
    is_semantic: bool
    key: str
    text: str


class Client:
    def __init__(self, gateway: Gateway, provider: Provider) -> None:
        self.gateway, self.provider = gateway, provider
        self._connection = http.client.HTTPConnection(gateway.url.removeprefix("http://"))

    def ask(self, *turns: str, namespace: str = "main", may_store: bool = True) -> Reply:
        messages = [
            {"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(turns)
        ]
        headers = {"content-type": "application/json", "rehit-namespace": namespace}
        headers |= {} if may_store else {"cache-control": "no-store"}
        body = json.dumps({"model": "m", "messages": messages}).encode()
        self._connection.request("POST", "/v1/chat/completions", body, headers)
        response = self._connection.getresponse()
        status, text = (
            response.headers["cache-status"],
            json.load(response)["choices"][0]["message"]["content"],
        )
        key = re.search(r'key="([^"]*)"', status)
        return Reply("hit;" in status and "detail=semantic" in status, key[1] if key else "", text)


@contextmanager
def serving(*flags: object):
    with (
        tempfile.TemporaryDirectory() as folder,
        Provider() as provider,
        Gateway(folder, "--upstream", provider.url, "--semantic", *flags) as gateway,
    ):
        yield Client(gateway, provider)


def replay(stream: list[Asked], wording: Wording, budget: float) -> tuple[list[bool | None], dict]:
    """Each request's outcome, and the gateway's own stats."""
    outcomes, labels = [], {}
    with serving("--max-error", budget) as client:
        for asked in stream:
            client.provider.answer = lambda _, asked=asked: answer_to(asked, wording)
            reply = client.ask(asked.question)
            outcomes.append(labels[reply.key] == asked.label if reply.is_semantic else None)
            labels.setdefault(reply.key, asked.label)
        return outcomes, client.gateway.stats()["semantic"]


def labelled_pairs() -> dict[str, list[tuple[str, str, bool]]]:
    lines = Path(__file__).with_name("look-alikes.txt").read_text(encoding="utf-8").splitlines()[1:]
    written = [re.split(r" ([=!]) (?!.* [=!] )", line) for line in lines]
    return {
        "near-misses.jsonl": [(row["a"], row["b"], row["same"]) for row in rows("near-misses")],
        "look-alikes.txt": [(a, b, sign == "=") for a, sign, b in written],
        "PAWS, 600 pairs": [(row["a"], row["b"], row["same"]) for row in rows("paws-pairs")[:600]],
    }


def served_pairs(client: Client, name: str, pairs: list[tuple[str, str, bool]]) -> tuple[float, float]:
    """The shares of look-alikes and of paraphrases that are served. Each pair has a namespace to itself."""
    served = {False: [], True: []}
    for number, (stored, asked, same) in enumerate(pairs):
        namespace = f"{name[:4]}-{number}"
        client.ask(stored, namespace=namespace)
        served[same].append(client.ask(asked, namespace=namespace, may_store=False).is_semantic)
    return tuple(sum(hits) / len(hits) for hits in served.values())


def follow_ups(client: Client) -> Tally:
    """Each chat is stored, asked again in other words, and asked in three ways that must miss."""
    chats, outcomes = rows("follow-ups"), []
    for number, chat in enumerate(chats):
        others = (chats * 3)[number + len(chats) // 2 :]
        other = next(other for other in others if other["follow_up"] != chat["follow_up"])  # chats recur
        where = {"namespace": f"chat-{number}"}
        client.ask(chat["first"], client.ask(chat["first"], **where).text, chat["follow_up"], **where)
        where["may_store"] = False
        reworded = (chat["first_paraphrase"], client.ask(chat["first_paraphrase"], **where).text)
        outcomes.append(client.ask(*reworded, chat["follow_up_paraphrase"], **where).is_semantic or None)
        for turns in (
            (chat["follow_up"],),
            (other["first"], reworded[1], chat["follow_up"]),
            (*reworded, other["follow_up_paraphrase"]),
        ):
            outcomes += [False] * client.ask(*turns, **where).is_semantic
    return Tally.of(outcomes)._replace(requests=len(chats))
