"""An erasure leaves no byte, costs what it erases, and works when the disk or the clock does not."""

import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rehit.core.entry import Selector
from rehit.stores.sqlite import traces
from tests.stores.helpers import Clock, entry, files_of, sized
from tests.stores.servers import wait_for


def churn(store, seed):
    """Deletions make SQLite repack pages. Returns the names of the entries that are gone."""
    chance, live, gone = random.Random(seed), [], []
    for batch in range(12):
        names = [f"<{batch}.{number}>" for number in range(400)]
        store.put_many([entry(f"k{n[1:-1]}", n.encode() * chance.randrange(2, 300)) for n in names])
        live += names
        chance.shuffle(live)
        for _ in range(5):
            some, live = live[:60], live[60:]
            store.delete([f"k{name[1:-1]}" for name in some])
            gone += some
    return gone, live


def left_in(folder, names):
    found = {b"<%s>" % piece.partition(b">")[0][:8] for piece in files_of(folder).split(b"<")}
    return [name for name in names if name.encode() in found]


def test_an_erasure_also_clears_copies_of_entries_that_went_earlier(opened, tmp_path, monkeypatch):
    store = opened(tmp_path).backing
    gone, live = churn(store, seed=1)
    with monkeypatch.context() as patch:
        patch.setattr(traces, "sweep", lambda database: database.close())
        store.purge(Selector(tenant="nobody"))
    assert left_in(tmp_path, gone), "SQLite has left no copies, so this tests nothing"
    with store._database.transaction() as connection:
        traces.merge_notes(connection)
    store.purge(Selector(tenant="nobody"))
    assert not left_in(tmp_path, gone)
    assert all(store.get_many([f"k{name[1:-1]}" for name in live]))
    assert store._database.read("PRAGMA integrity_check") == [("ok",)]


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux")
def test_an_erasure_reads_and_writes_a_small_part_of_a_large_store(opened, tmp_path):
    def transferred():
        return sum(int(line.split()[1]) for line in Path("/proc/self/io").read_text().splitlines()[:2])

    with opened(tmp_path) as store:
        tenants = ["leaver" if number % 7000 == 3000 else "stayer" for number in range(20_000)]
        store.backing.put_many([sized(f"k{n}", 2000, tenant=tenant) for n, tenant in enumerate(tenants)])
    store, before = opened(tmp_path), transferred()
    assert store.purge(Selector(tenant="leaver")) == {"answer": 3}
    assert transferred() - before < (tmp_path / "cache.sqlite").stat().st_size / 10


def test_an_erasure_deletes_damaged_files_and_other_purges_do_not(opened, tmp_path):
    store, damaged = opened(tmp_path), tmp_path / "cache.sqlite.damaged-20260101-000000-abcd-wal"
    damaged.write_bytes(b"leaver")
    store.purge(Selector(model="m"))
    assert damaged.exists()
    store.purge(Selector(tenant="leaver"))
    assert not damaged.exists()


@pytest.mark.parametrize("kind", ["memory", "sqlite", "redis"])
def test_a_request_from_before_the_clock_stepped_back_is_still_erased(kind, place, opened):
    location, clock = place(kind), Clock()
    gateway = opened(location, clock=clock)
    early, late = (entry(key, tenant="leaver", clock=clock) for key in ("early", "late"))
    clock.skipped = -3600
    (gateway if kind == "memory" else opened(location, clock=clock)).purge(Selector(tenant="leaver"))
    gateway.put(early)  # perhaps before the gateway has heard of the purge
    gateway.flush()
    assert not gateway.put(late)
    wait_for(lambda: not list(gateway.scan(Selector())))


FULL_DISK = """
import os, sys
from rehit.core.entry import Selector
from rehit.stores.factory import open_store
from tests.stores.helpers import entry, files_of

folder, size, free = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
with open_store(folder + "/store") as store:
    for number in range(0, 12_000_000 // size, 20):
        names = range(number, min(number + 20, 12_000_000 // size))
        store.backing.put_many([entry(f"k{n}", b"leaver" * (size // 6), tenant="leaver") for n in names])
    store.backing.put(entry("other"))
with open(folder + "/filler", "wb", buffering=0) as filler:
    room = os.statvfs(folder)
    filler.write(bytes(room.f_bavail * room.f_frsize - free))
with open_store(folder + "/store") as store:
    assert store.purge(Selector(tenant="leaver")) == {"answer": 12_000_000 // size}
    assert b"leaver" not in files_of(store.folder)
    assert store.backing.get("other") and store.backing.put(entry("new", bytes(1_000_000)))
"""


@pytest.mark.parametrize(("entry_bytes", "free_bytes"), [(6000, 6_000_000), (6000, 0), (6_000_000, 0)])
def test_an_erasure_works_on_a_full_disk(tmp_path, entry_bytes, free_bytes):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=40m none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs a private mount")
    command = [*mounted, sys.executable, "-c", FULL_DISK, tmp_path, str(entry_bytes), str(free_bytes)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
