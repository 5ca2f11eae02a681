"""A broken cache slows a request; it never fails it."""

import signal
import sqlite3
import sys
import time
from contextlib import closing

import psutil

from tests.support.gateway import is_hit, text_of, wait_for


def database(gateway):
    (path,) = (
        path for path in gateway.store.iterdir() if path.is_file() and path.read_bytes()[:6] == b"SQLite"
    )
    return path


def health(gateway):
    reply = gateway.client.get("/rehit/health")
    assert reply.status_code == 200
    return reply.json()["status"]


def test_what_was_stored_a_second_before_kill_9_is_there(start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url)
    answers = [text_of(gateway.ask(str(number))) for number in range(50)]
    time.sleep(1)
    gateway.stop(signal.SIGKILL)
    again = start_gateway("--upstream", provider.url)
    assert [text_of(again.ask(str(number))) for number in range(50)] == answers


def test_a_ruined_store_is_moved_aside(start_gateway, provider):
    with start_gateway("--upstream", provider.url) as first:
        first.ask("A")
    database(first).write_bytes(b"not a database" * 999)
    gateway = start_gateway("--upstream", provider.url)
    assert [text_of(gateway.ask("A")) for _ in range(2)] == ["answer 2"] * 2
    assert "WARNING" in gateway.log
    assert any(
        path.read_bytes().startswith(b"not a database") for path in gateway.store.rglob("*") if path.is_file()
    )


def test_a_locked_store_still_answers_and_recovers(start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url)
    gateway.ask("A")
    with closing(sqlite3.connect(database(gateway), isolation_level=None, timeout=60)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert text_of(gateway.ask("B")) == "answer 2"
        wait_for(lambda: health(gateway) == "degraded")
        assert text_of(gateway.ask("C")) == "answer 3"
        assert gateway.stats()["store_problem"]
    wait_for(lambda: health(gateway) == "ok")
    assert "WARNING" in gateway.log
    assert is_hit(gateway.ask("B"))


def test_a_full_disk_still_answers(start_gateway, provider):
    small_files = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))"
    command = (sys.executable, "-c", f"{small_files}; from rehit.cli.main import main; main()")
    gateway = start_gateway("--upstream", provider.url, command=command)
    provider.answer = lambda request: request["messages"][0]["content"] * 100_000
    for number in range(20):
        assert text_of(gateway.ask(str(number))) == str(number) * 100_000
    wait_for(lambda: "WARNING" in gateway.log)
    assert gateway.ask("A").status_code == 200


def test_a_store_that_cannot_be_created_still_answers(start_gateway, provider, tmp_path):
    (tmp_path / "file").write_text("")
    gateway = start_gateway("--upstream", provider.url, "--store", tmp_path / "file" / "store")
    assert text_of(gateway.ask("A")) == "answer 1"
    assert health(gateway) == "degraded"
    assert gateway.stats()["misses"] == 1
    assert gateway.admin("metrics").status_code == 200


def test_the_size_limit_holds_and_an_answer_over_it_is_delivered(start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url, "--max-size", "100KB", "--eviction", "lru")
    provider.answer = lambda request: "x" * (200_000 if request.get("seed") else 1000)
    for number in range(300):
        gateway.ask(str(number))
        assert is_hit(gateway.ask("0"))
    assert 50_000 < gateway.stats()["bytes"] <= 100_000
    assert not is_hit(gateway.ask("1"))
    for _ in range(2):
        large = gateway.ask("A", seed=1)
        assert (len(text_of(large)), is_hit(large)) == (200_000, False)


def test_a_worker_that_dies_is_replaced_and_none_outlives_its_parent(start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url, "--workers", 2)

    def workers():
        children = psutil.Process(gateway.process.pid).children()
        return [
            child for child in children if child.status() != "zombie" and "spawn_main" in str(child.cmdline())
        ]

    victim = workers()[0]
    victim.kill()
    wait_for(lambda: "starting another" in gateway.log and len(workers()) == 2)
    assert gateway.ask("A").status_code == 200
    orphans = workers()
    gateway.stop(signal.SIGKILL)
    wait_for(lambda: not any(worker.is_running() and worker.status() != "zombie" for worker in orphans))
