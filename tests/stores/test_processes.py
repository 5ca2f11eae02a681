"""Several processes, forks, abrupt ends and a full disk."""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from textwrap import dedent

import pytest

from rehit.core.entry import Selector
from tests.stores.helpers import SECRET, keys_in
from tests.stores.servers import wait_for

PRELUDE = """
import os, sys, time
from rehit.stores.factory import open_store
from tests.stores.helpers import entry, sized
"""


def start(script, *arguments):
    command = [sys.executable, "-c", PRELUDE + dedent(script), *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes)


def finish(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return output, errors


def test_eight_processes_open_one_new_folder_at_once(opened, tmp_path):
    script = """
        print(flush=True); input()
        store = open_store(sys.argv[1])
        for number in range(100):
            store.put(entry(f"{sys.argv[2]}.{number}"))
            store.counters.add("puts")
            if number % 20 == 0:
                store.flush()
        print(store.secret.hex())
    """
    with ExitStack() as stack:
        processes = [stack.enter_context(start(script, tmp_path / "new", number)) for number in range(8)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            print(file=process.stdin, flush=True)
        secrets = {finish(process)[0].strip() for process in processes}
    store = opened(tmp_path / "new")
    assert secrets == {store.secret.hex()}
    assert all(store.get_many([f"{writer}.{number}" for writer in range(8) for number in range(100)]))
    assert store.counts()["puts"] == 800


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_both_sides_of_a_fork_work_and_the_child_outlasts_the_parents_handles(
    opened, place, monkeypatch, kind
):
    monkeypatch.setenv("REHIT_SECRET", SECRET)
    location = place(kind)
    script = """
        first, second = open_store(sys.argv[1]), open_store(sys.argv[1])
        first.put(entry("before"))
        first.counters.add("once")
        child_is_in, parent_is_out = os.pipe(), os.pipe()
        if not (child := os.fork()):
            first.put(entry("child 1"))
            os.write(child_is_in[1], b".")
            os.read(parent_is_out[0], 1)
            second.put(entry("child 2"))
            first.flush()
            os._exit(0 if first.get("before") and second.get("parent") else 1)
        os.read(child_is_in[0], 1)
        second.put(entry("parent"))
        first.close(), second.close()
        os.write(parent_is_out[1], b".")
        assert os.waitpid(child, 0)[1] == 0
    """
    finish(start(script, location))
    store = opened(location)
    assert keys_in(store.scan(Selector())) == ["before", "child 1", "child 2", "parent"]
    assert store.counts()["once"] == 1


def test_nothing_is_lost_by_a_pool_a_forgotten_store_or_an_exception(opened, tmp_path):
    script = """
        import gc, multiprocessing
        def work(name):
            global kept
            kept = open_store(sys.argv[1])
            for number in range(3):
                kept.put(entry(f"{name}{number}"))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(work, ["pool"])
        process = multiprocessing.get_context("fork").Process(target=work, args=["process"])
        process.start(), process.join()
        work("forgotten")
        work("last")
        gc.collect()
        raise SystemExit
    """
    assert finish(start(script, tmp_path)) == ("", "")
    assert opened(tmp_path).holdings()["answer"].entries == 12


def test_after_kill_9_the_store_is_sound_and_holds_all_but_the_last_moment(opened, tmp_path):
    script = """
        store = open_store(sys.argv[1])
        for number in range(10**9):
            store.put(sized(f"k{number}"))
            time.sleep(0.0005)
    """
    watcher = opened(tmp_path, memory_bytes=0)
    with start(script, tmp_path) as process:
        try:
            wait_for(lambda: watcher.get("k300"), 120)  # with no flush by the writer
        finally:
            process.kill()
    watcher.close()
    store = opened(tmp_path)
    count = store.holdings()["answer"].entries
    assert count > 300
    assert all(store.get_many([f"k{number}" for number in range(count)]))


def test_a_full_disk_is_a_warning_and_writing_resumes(tmp_path):
    script = """
        import resource
        store = open_store(sys.argv[1])
        store.put(entry("early")); store.flush()
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, unlimited[1]))
        store.put(sized("large", 1_000_000)); store.flush()
        assert store.problem and store.get("early")
        taken = [store.put(sized(f"k{number}", 1_000_000)) for number in range(60)]
        assert taken[0] and not taken[-1], "the queue is bounded"
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        while store.problem:
            time.sleep(0.01)
        assert store.backing.get("large") and store.backing.get("early")
    """
    assert "degraded" in finish(start(script, tmp_path))[1]
    assert not list(tmp_path.glob("*damaged*"))


@pytest.mark.parametrize("has_store", [False, True])
def test_a_read_only_folder_is_a_warning_and_a_miss(opened, has_store):
    script = """
        open_store("memory").close()  # imports, while this process may still read them
        import encodings.utf_8_sig, rehit.stores.sqlite.store
        if os.geteuid() == 0:
            os.setuid(65534)  # permissions do not stop root
        store = open_store(sys.argv[1])
        store.put(entry("k")); store.flush()
        assert store.problem and store.get("other") is None and store.lease("job", "me", 1)
    """
    with tempfile.TemporaryDirectory() as folder:
        if has_store:
            opened(folder).close()
        before = set(Path(folder).iterdir())
        for path in (*before, Path(folder)):
            path.chmod(0o555)
        warnings = finish(start(script, folder))[1]
        assert set(Path(folder).iterdir()) == before
    assert "degraded" in warnings
    assert "Traceback" not in warnings
