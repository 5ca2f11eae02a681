"""Sends questions to a real `rehit serve`, back to back, in front of an instant upstream."""

import http.client
import json
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.semantic.in_process import Tally
from benchmarks.semantic.traffic import rows
from tests.semantic.simulation import Asked, Simulation, judged_pair
from tests.support.gateway import Gateway, rehit
from tests.support.provider import Provider, Scripted, chat_reply


class Reply(NamedTuple):
    is_semantic: bool
    status: str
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
        return Reply("hit;" in status and "detail=semantic" in status, status, text)


class _MeteredProvider(Provider):
    """Answers as the simulation does, with a usage that follows the texts' lengths."""

    simulation = None

    def _usual_reply(self, seen, path):
        if self.simulation is None:
            return super()._usual_reply(seen, path)
        prompt = seen.json["messages"][-1]["content"]
        text = self.simulation.reply(prompt)
        usage = dict(
            zip(("prompt_tokens", "completion_tokens"), self.simulation.usage(prompt, text), strict=True)
        )
        return Scripted(chat_reply(text, usage=usage))


@contextmanager
def serving(*flags: object, rows: dict[str, str] | None = None):
    with tempfile.TemporaryDirectory() as folder, _MeteredProvider() as provider:
        if rows:
            lines = (
                json.dumps({"question": question, "answer": answer}) for question, answer in rows.items()
            )
            Path(folder, "faq.jsonl").write_text("\n".join(lines))
            rehit(
                folder, "import", "--faq", "faq.jsonl", "--model", "m", "--store", "store"
            ).check_returncode()
        with Gateway(folder, "--upstream", provider.url, "--semantic", *flags) as gateway:
            yield Client(gateway, provider)


def replay(stream: list[Asked], simulation: Simulation) -> tuple[list[bool | None], dict]:
    """Each request's outcome under plain `--semantic`, and the gateway's own stats."""
    with serving() as client:
        client.provider.simulation = simulation
        replies = [client.ask(asked.question) for asked in stream]
        outcomes = [
            simulation.outcome(asked, got.status, got.text)
            for asked, got in zip(stream, replies, strict=True)
        ]
        return outcomes, client.gateway.stats()["semantic"]


def pinned_rows() -> tuple[int, float]:
    """Of near-misses-2 as pinned rows: the look-alikes served, and the share of English paraphrases served."""
    pairs = rows("near-misses-2")
    answers = {pair["a"]: f"Page {number} says so." for number, pair in enumerate(pairs)}
    right = {(pair["b"], answers[pair["a"]]) for pair in pairs if pair["same"]}
    with serving(rows=answers) as client:
        client.provider.answer = lambda request: (
            "yes" if judged_pair(request["messages"][-1]["content"]) in right else "no"
        )
        served = [pair for pair in pairs if "detail=pinned" in client.ask(pair["b"], may_store=False).status]
    english = [
        pair for pair in pairs if pair["same"] and pair["kind"] not in ("spanish", "german", "chinese")
    ]
    return sum(not pair["same"] for pair in served), sum(pair in served for pair in english) / len(english)


def labelled_pairs() -> dict[str, list[tuple[str, str, bool]]]:
    lines = Path(__file__).with_name("look-alikes.txt").read_text(encoding="utf-8").splitlines()[1:]
    written = [re.split(r" ([=!]) (?!.* [=!] )", line) for line in lines]
    return {
        "near-misses.jsonl": [(row["a"], row["b"], row["same"]) for row in rows("near-misses")],
        "near-misses-2.jsonl": [(row["a"], row["b"], row["same"]) for row in rows("near-misses-2")],
        "look-alikes.txt": [(a, b, sign == "=") for a, sign, b in written],
        "PAWS, 600 pairs": [(row["a"], row["b"], row["same"]) for row in rows("paws-pairs")[:600]],
    }


def served_pairs(client: Client, name: str, pairs: list[tuple[str, str, bool]]) -> tuple[float, float]:
    """The shares of look-alikes and of paraphrases that are served. Each pair has a namespace to itself."""
    served = {False: [], True: []}
    for number, (stored, asked, same) in enumerate(pairs):
        namespace = f"{name[:14].replace(' ', '')}-{number}"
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
