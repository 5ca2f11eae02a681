"""Shares one compiled call among threads.

Every thread runs the whole step, which is a series of phases of the form

    for task in shared(team, num_tasks): ...

A thread takes its own run of tasks first, so that it reads memory in order, and then helps the others.
A phase ends when its tasks are done, with no barrier. So a thread that the system has descheduled
delays the others only if it is in the middle of a task.
"""

import os
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model

from rehit.engine.kernels.memory import pointers
from rehit.engine.kernels.numba_adapter import RefType, cgutils, iternext_impl
from rehit.engine.kernels.target import IS_X86, kernel

_CACHE_LINE = 8  # in counters; each gets a line of its own
_PHASE, _HELPED, _TAKEN = range(3)
_SPINS_BEFORE_YIELDING = 1000
_SPINS_BEFORE_SLEEPING = 50_000

_yield_core = types.ExternalFunction("SwitchToThread" if os.name == "nt" else "sched_yield", types.int32())


class Team(NamedTuple):
    """One thread's view of one step."""

    thread: int
    counters: Any  # [phase, thread, line]: the tasks taken from each thread's run; last, the tasks done
    progress: Any  # this thread's phase, the runs that it has emptied there, and the tasks that it took
    step: int  # the number of earlier steps
    num_begun: Any  # counts the steps begun; shared by all steps


def form_team(num_threads: int, num_phases: int, num_begun: Any) -> list[Team]:
    counters = np.zeros((num_phases, num_threads + 1, _CACHE_LINE), np.int64)
    progress, step = np.zeros((num_threads, 2 * _CACHE_LINE), np.int64), int(num_begun[0])
    return [Team(thread, counters, progress[thread], step, num_begun) for thread in range(num_threads)]


@kernel
def begin(team: Team) -> None:
    if team.thread == 0:
        _fetch_add(team.num_begun, (0,), 1)


@kernel
def linger(team: Team) -> None:
    """Spin briefly until the next step begins, to save the cost of waking this helper thread."""
    for _ in range(_SPINS_BEFORE_SLEEPING):
        if team.thread == 0 or _acquire(team.num_begun, (0,)) > team.step + 1:
            break
        _pause()


@kernel
def _next_task(team: Team, num_tasks: int) -> Any:
    """A task that no other thread gets, or -1 once all are done."""
    counters, progress = team.counters, team.progress
    phase, num_threads = progress[_PHASE], counters.shape[1] - 1
    while progress[_HELPED] < num_threads:
        owner = (team.thread + progress[_HELPED]) % num_threads
        task = owner * num_tasks // num_threads + _fetch_add(counters, (phase, owner, 0), 1)
        if task < (owner + 1) * num_tasks // num_threads:
            progress[_TAKEN] += 1
            return task
        progress[_HELPED] += 1

    done = (phase, num_threads, 0)
    _fetch_add(counters, done, progress[_TAKEN])
    spins = 0
    while _acquire(counters, done) < num_tasks:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            _yield_core()
        else:
            _pause()
    progress[_PHASE], progress[_HELPED], progress[_TAKEN] = phase + 1, 0, 0
    return -1


class _Tasks(types.SimpleIteratorType):
    """The iterator behind `shared`. It holds the arguments of `_next_task`."""

    def __init__(self, arguments: Any) -> None:
        self.arguments = arguments
        super().__init__(f"Tasks({arguments})", types.int64)


@register_model(_Tasks)
class _TasksModel(models.TupleModel):
    def __init__(self, manager: Any, tasks: _Tasks) -> None:
        super().__init__(manager, tasks.arguments)


@intrinsic
def shared(typing: Any, team: Any, num_tasks: Any) -> Any:
    """This thread's share of `range(num_tasks)`. The loop ends when every share is done."""
    tasks = _Tasks(types.Tuple([team, types.int64]))

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_tuple(builder, tasks.arguments, arguments)

    return tasks(*tasks.arguments), lower


@lower_builtin("iternext", _Tasks)
@iternext_impl(RefType.UNTRACKED)
def _iterate(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    callee = types.Dispatcher(_next_task)
    call = callee.get_call_type(context.typing_context, tuple(signature.args[0].arguments), {})
    task = context.get_function(callee, call)(builder, cgutils.unpack_tuple(builder, arguments[0]))
    result.set_valid(builder.icmp_signed(">=", task, task.type(0)))
    result.yield_(task)


@intrinsic
def _fetch_add(typing: Any, array: Any, index: Any, amount: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (counter,) = pointers(context, builder, signature, arguments)
        return builder.atomic_rmw("add", counter, arguments[2], "acq_rel")

    return types.int64(array, index, types.int64), lower


@intrinsic
def _acquire(typing: Any, array: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load_atomic(*pointers(context, builder, *call), "acquire", 8)

    return types.int64(array, index), lower


@intrinsic
def _pause(typing: Any) -> Any:
    def lower(context: Any, builder: Any, *call: Any) -> None:
        if IS_X86:
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause"), [])

    return types.none(), lower
