"""A caller who asks for a new sample gets one, and a rerun gets the same samples again."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rehit.core.entry import Selector
from tests.stores import servers
from tests.support.gateway import environment, text_of
from tests.support.gateway import rehit as command
from tests.support.provider import Scripted, chat_reply


async def samples(rig, run, count):
    return [(await rig.ask(headers={"rehit-run": run}, temperature=1))[2] for _ in range(count)]


async def test_samples_outside_a_run_are_fresh_and_never_collapsed(rig):
    rig.start()
    replies = [await rig.ask(temperature=1) for _ in range(5)]
    replies += await asyncio.gather(*(rig.ask(temperature=1) for _ in range(45)))
    assert {reply[:2] for reply in replies} == {("bypass", "sampled")}
    assert len({reply[2] for reply in replies}) == 50
    assert not list(rig.store.scan(Selector()))
    assert rig.store.counts()["forgone_hits|reason=sampled"] == 49


@pytest.mark.parametrize(
    ("mode", "fields", "is_sample"),
    [
        ("explicit", {}, False),
        ("explicit", {"temperature": 0}, False),
        ("explicit", {"temperature": 0.1}, True),
        ("explicit", {"temperature": "0.7"}, True),
        ("explicit", {"temperature": 1, "seed": 7}, False),
        ("explicit", {"temperature": 1, "seed": 0}, False),
        ("explicit", {"temperature": 1, "seed": -1}, True),
        ("explicit", {"temperature": 1, "seed": None}, True),
        ("all", {}, True),
        ("all", {"temperature": 0}, False),
        ("all", {"seed": 7}, False),
        ("shared", {"temperature": 1}, False),
    ],
)
async def test_which_requests_ask_for_a_sample(rig, mode, fields, is_sample):
    await rig.start(samples=mode).ask(**fields)
    assert (await rig.ask(**fields))[0] == ("bypass" if is_sample else "hit")


async def test_a_rerun_gets_the_same_samples_in_order_and_pays_only_for_more(rig):
    first = await samples(rig.start(), "one", 5)
    assert len(set(first)) == 5
    assert await samples(rig.start(), "two", 5) == first
    assert len(rig.provider.calls) == 5
    longer = await samples(rig, "three", 7)
    assert (longer[:5], len(set(longer)), len(rig.provider.calls)) == (first, 7, 7)
    assert (await rig.ask(headers={"rehit-sample": "3"}, temperature=1))[2] == first[2]
    assert not any("rehit-run" in call.headers for call in rig.provider.calls)


async def test_a_run_goes_on_in_another_process(rig):
    first = await samples(rig.start(), "one", 2)
    assert len({*first, *await samples(rig.start(), "one", 2)}) == 4


@pytest.mark.parametrize("failure", [Scripted({"error": {}}, 500), Scripted(chat_reply("No", refusal="No"))])
async def test_a_failed_call_gives_its_number_back(rig, failure):
    first = await samples(rig.start(), "one", 1)
    rig.provider.script.append(failure)
    await samples(rig, "one", 1)
    first += await samples(rig, "one", 2)
    assert await samples(rig, "two", 3) == first
    assert len(rig.provider.calls) == 4


async def test_a_run_gets_fresh_samples_while_the_store_cannot_number_them(rig, monkeypatch):
    await samples(rig.start(), "one", 1)
    monkeypatch.setattr(rig.store.backing, "lease", lambda *_: 1 / 0)
    assert await samples(rig, "two", 2) == ["answer 2", "answer 3"]


async def test_a_pinned_answer_is_served_whatever_the_temperature(rig):
    await samples(rig.start(), "one", 1)
    (entry,) = rig.store.scan(Selector())
    rig.store.set_pinned(entry.key, True)
    assert await rig.ask(temperature=1) == ("hit", "pinned", "answer 1")
    assert await samples(rig, "two", 2) == ["answer 1"] * 2


def test_a_run_sent_at_once_through_several_workers(start_gateway, provider, tmp_path):
    (tmp_path / "faq.csv").write_text("question,answer\nWhen?,At nine.")
    assert command(tmp_path, "import", "--faq", "faq.csv", "--model", "m", "--store", "store").returncode == 0
    gateway = start_gateway("--upstream", provider.url, "--workers", 2)

    def run(name):
        headers = {"rehit-run": name, "connection": "close"}
        with ThreadPoolExecutor(20) as pool:
            return sorted(pool.map(lambda _: text_of(gateway.ask("A", headers, temperature=1)), range(20)))

    first = run("one")
    assert (len(set(first)), run("two"), len(provider.calls)) == (20, first, 20)
    assert text_of(gateway.ask("When?", temperature=1)) == "At nine."


@pytest.mark.skipif(not servers.PROGRAM, reason="needs redis-server or valkey-server")
def test_a_run_on_redis(start_gateway, provider, tmp_path):
    with servers.Server(tmp_path / "redis") as redis:
        gateway = start_gateway(
            "--upstream", provider.url, "--store", redis.url, env={"REHIT_SECRET": "ab" * 32}
        )

        def run(name):
            with ThreadPoolExecutor(5) as pool:
                replies = pool.map(lambda _: gateway.ask("A", {"rehit-run": name}, temperature=1), range(5))
                return sorted(map(text_of, replies))

        first = run("one")
        assert (len(set(first)), run("two"), len(provider.calls)) == (5, first, 5)


PROGRAM = """
import multiprocessing, sys
import openai, rehit

def ask(_):
    client = rehit.Cache("store").wrap(openai.OpenAI(base_url=sys.argv[1], api_key="sk-one"))
    messages = [{"role": "user", "content": "A"}]
    reply = client.chat.completions.create(model="m", messages=messages, temperature=1)
    return reply.choices[0].message.content

if __name__ == "__main__":
    with multiprocessing.Pool(2) as pool:
        print(sorted([ask(0), *pool.map(ask, range(4))]))
"""


def test_a_program_and_its_children_are_one_run(provider, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    program = [sys.executable, "program.py", f"{provider.url}/v1"]
    outputs = [
        subprocess.check_output(program, cwd=tmp_path, env=environment(tmp_path), text=True) for _ in "12"
    ]
    assert outputs == [f"{[f'answer {number}' for number in range(1, 6)]}\n"] * 2
    assert len(provider.calls) == 5
