"""The feed follower, purge listeners and fork hooks."""

import os
import weakref

import pytest

from rehit.core.entry import Selector
from rehit.stores import lifecycle
from rehit.stores.base import Lost, Purged, Written
from rehit.stores.changes import follower
from rehit.stores.changes.listeners import on_purge
from rehit.stores.factory import open_store
from tests.stores.helpers import entry


class Recorder:
    def __init__(self):
        self.keys, self.resets, self.heard = set(), 0, []

    def reset(self, entries):
        self.keys, self.resets = {each.key for each in entries}, self.resets + 1

    def take(self, entries):
        self.keys.update(each.key for each in entries)

    def drop(self, keys, is_purge):
        self.keys.difference_update(keys)

    def hear(self, change="fork"):
        self.heard.append(change)


@pytest.mark.parametrize(("backlog", "resets"), [(100, 1), (2, 2)])
def test_a_view_follows_its_entries_and_is_reloaded_after_too_many_changes(monkeypatch, backlog, resets):
    monkeypatch.setattr(follower, "_MAX_BACKLOG", backlog)
    with open_store("memory") as store:
        view = Recorder()
        following = follower.Follower(store, view, Selector(tenant="ours"), "q")
        store.put(entry("q0", tenant="ours"))
        store.flush()
        following.catch_up()
        assert view.keys == {"q0"}
        store.put_many([entry(key, tenant="ours") for key in ("q1", "q2", "other")])
        store.put(entry("q3", tenant="theirs"))
        store.purge(Selector(key="q0"))
        following.catch_up()
        assert (view.keys, view.resets) == ({"q1", "q2"}, resets)


def test_a_gap_in_the_feed_counts_as_a_full_purge_and_the_listener_is_not_kept_alive():
    with open_store("memory") as store:
        listener, purge = Recorder(), Purged(Selector(tenant="a"), 1.0)
        on_purge(store, listener.hear)
        store._mirror.apply([Written("k", "answer"), purge, Lost()])
        store.flush()
        assert [heard.selector for heard in listener.heard] == [purge.selector, Selector()]
        reference = weakref.ref(listener)
        del listener
        assert reference() is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_child_hook_runs_only_in_the_child():
    owner = Recorder()
    lifecycle.on_fork(child=owner.hear)
    if (child := os.fork()) == 0:
        os._exit(len(owner.heard))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    assert owner.heard == []
