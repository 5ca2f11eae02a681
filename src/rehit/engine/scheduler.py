"""Continuous batching: each step decodes every running sequence and prefills one chunk of prompts.

Sequences run first come, first served. When pages run out, the newest sequence is preempted. Its pages
stay cached while there is room, so the sequence can usually resume without a full prefill.
"""

import time
from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from rehit.core.counters import Meter
from rehit.core.entry import Selector
from rehit.core.errors import InputError
from rehit.engine.backends.base import Backend, Segment
from rehit.engine.blending import Blender
from rehit.engine.costs import StepCosts
from rehit.engine.drafting.drafter import MAX_DRAFT
from rehit.engine.drafting.history import AnswerHistory
from rehit.engine.options import EngineOptions
from rehit.engine.pages.layout import PAGE_TOKENS, Array
from rehit.engine.pages.paging import Pager
from rehit.engine.pages.table import PageTable
from rehit.engine.sequence import Sequence

if TYPE_CHECKING:
    from rehit.engine.pruning import Pruner

PRUNING_WINDOW = 32  # a prompt's last tokens, whose queries a pruner sees


@dataclass
class Scheduler:
    """Admits, batches and preempts sequences, one step at a time."""

    _backend: Backend
    pager: Pager
    _options: EngineOptions
    _meter: Meter
    _blender: Blender
    _pruner: "Pruner | None"
    _history: AnswerHistory | None  # None turns drafts off
    costs: StepCosts

    def __post_init__(self) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._pinned: PageTable | None = None
        self._is_pool_full = False  # set by a preemption; no sequence is admitted until one finishes

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    def step(self) -> None:
        self._drop_cancelled()
        self._blend()
        plan = self._plan()
        if not plan:
            return
        started = time.perf_counter()
        logits = iter(self._backend.forward([segment for _, segment in plan]))
        num_tokens = sum(len(segment.token_ids) for _, segment in plan)
        self.costs.record(time.perf_counter() - started, len(plan), num_tokens)
        for sequence, segment in plan:
            self._advance(sequence, segment, 0, len(segment.token_ids) - segment.num_drafted)
        for sequence, segment in plan:
            rows = list(islice(logits, segment.wants_logits + segment.num_drafted))
            if segment.num_drafted:
                self._verify(sequence, segment, rows)
            else:
                self._process_output(sequence, rows[0] if rows else None)

    def purge(self, selector: Selector, when: float) -> None:
        self.pager.cache.purge(selector, when)
        if self._history:
            self._history.purge(selector)

    def fail_all(self, error: Exception) -> None:
        for generation in {sequence.generation: None for sequence in (*self.running, *self.waiting)}:
            generation.is_cancelled = True
            generation.listener(error)
        self._drop_cancelled()

    def _drop_cancelled(self) -> None:
        for sequence in [each for each in self.running if each.generation.is_cancelled]:
            self._finish(sequence)
        if any(sequence.generation.is_cancelled for sequence in self.waiting):
            self.waiting = deque(each for each in self.waiting if not each.generation.is_cancelled)

    def _blend(self) -> None:
        """Advance the oldest sequence that is still blending its chunks by one step."""
        sequence = next((each for each in self.running if each.blending), None)
        if sequence and sequence.blending:
            has_room = next(sequence.blending, None)
            if has_room is None:
                sequence.blending = None
            elif not has_room:
                self._preempt_newest(sequence)

    def _plan(self) -> list[tuple[Sequence, Segment]]:
        plan: list[tuple[Sequence, int]] = []
        budget, index = self._options.prefill_chunk, 0
        while len(plan) < self._options.max_batch and (
            index < len(self.running) or (budget and self._admit())
        ):
            sequence = self.running[index]
            index += 1
            is_decoding = sequence.is_decoding
            wanted = 1 if is_decoding else min(self._next_stop(sequence) - sequence.table.position, budget)
            if wanted and not sequence.blending and (count := self._make_room(sequence, wanted)):
                plan.append((sequence, count))
                budget -= 0 if is_decoding else count
            index = min(index, len(self.running))  # the sequence may have been preempted
        drafts = [self._draft(sequence, len(plan)) for sequence, _ in plan]
        # Only now are the slots settled: a preemption may have packed a page that another sequence shares.
        return [
            (each, self._segment(each, count, draft))
            for (each, count), draft in zip(plan, drafts, strict=True)
        ]

    def _draft(self, sequence: Sequence, batch_size: int) -> list[int]:
        """Draft for a decoding sequence, as far as there are pages without a preemption."""
        table = sequence.table
        if self._history is None or not sequence.is_decoding:
            return []
        # Filling a page quantises an older one, which the tokens after that page must see.
        limit = ~table.length % PAGE_TOKENS if self.pager.pool.packs else MAX_DRAFT
        draft = sequence.draft(self._history.text_for(table.origin), limit, self.costs.row_cost(batch_size))
        return draft and draft[: self.pager.reserve(table, 1 + len(draft)) - 1]

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._options.max_batch:
            return False
        sequence = self.waiting[0]
        generation, table = sequence.generation, sequence.table
        others = [each.table for each in self.running]
        if others and (self._is_pool_full or not self.pager.can_admit(table, others)):
            return False
        if generation.pins:
            self._unpin()
            self.pager.protect(table)
        self.running.append(self.waiting.popleft())
        if generation.prompt.cuts:
            sequence.blending = self._blender.fill(sequence)
            return True
        # The last token must run, to give logits; a pruner needs the queries of several.
        num_fresh = PRUNING_WINDOW if self._will_prune(sequence) else 1
        self.pager.reuse(table, max(self._next_stop(sequence) - num_fresh, 0))
        sequence.queries.clear()
        if generation.cached_tokens is None:
            generation.cached_tokens = table.length
        return True

    def _make_room(self, sequence: Sequence, wanted: int) -> int:
        """Reserve pages, preempting newer sequences. Returns the tokens that fit, or 0 if preempted."""
        while not (count := self.pager.reserve(sequence.table, wanted)):
            if not self._preempt_newest(sequence):
                break
        return count

    def _preempt_newest(self, sequence: Sequence) -> bool:
        """Free the newest sequence's pages. Returns False if the newest was `sequence`."""
        newest = self.running[-1]
        if len(self.running) > 1:
            self._preempt(newest)
        else:
            self._fail(sequence, InputError("the request does not fit the pool; raise pool_size"))
        return newest is not sequence

    def _segment(self, sequence: Sequence, count: int, draft: list[int]) -> Segment:
        table, offload = sequence.table, self.pager.cache.offload
        end = table.position + count
        keeps_queries = end > sequence.num_prompt - PRUNING_WINDOW and self._will_prune(sequence)
        return Segment(
            token_ids=sequence.token_ids[table.position : end] + draft,
            position=table.position,
            num_stored=table.length,
            slots=[page.slot for page in table.pages],
            wants_logits=end == len(sequence.token_ids),
            queries=sequence.queries if keeps_queries else None,
            inputs=[] if offload and offload.wants_inputs else None,
            num_drafted=len(draft),
        )

    def _advance(self, sequence: Sequence, segment: Segment, start: int, stop: int) -> None:
        """Keep the keys and values of these tokens of the segment."""
        inputs = segment.inputs[0][:, start:stop] if segment.inputs else None
        self.pager.advance(sequence.table, stop - start, inputs)

    def _verify(self, sequence: Sequence, segment: Segment, rows: list[Array]) -> None:
        """Sample a token from each row, for as long as the samples are the drafted tokens."""
        for index, logits in enumerate(rows, start=1):
            if not self._sample(sequence, logits):
                return
            if segment.token_ids[index : index + 1] != sequence.token_ids[-1:]:
                break
            self._advance(sequence, segment, index, index + 1)
        self.pager.trim(sequence.table)

    def _sample(self, sequence: Sequence, logits: Array) -> bool:
        """Add a token and report it. Returns whether the sequence goes on."""
        generation = sequence.generation
        try:
            delta = sequence.extend(logits)
        except InputError as error:  # its grammar has grown too complex
            self._fail(sequence, error)
            return False
        generation.listener(delta)
        if delta.finish_reason:
            if self._history and sequence.num_generated > 1:
                self._history.add(generation.origin, sequence.token_ids, sequence.num_prompt)
            self._finish(sequence)
        return not delta.finish_reason

    def _fail(self, sequence: Sequence, error: InputError) -> None:
        self._finish(sequence)
        sequence.generation.is_cancelled = True
        sequence.generation.listener(error)

    def _process_output(self, sequence: Sequence, logits: Array | None) -> None:
        """After a step, prune a finished prompt, fork its choices and sample their tokens."""
        has_pages = True
        if sequence.table.position == sequence.num_prompt and self._will_prune(sequence):
            has_pages = self._prune(sequence)
        choices = [sequence]
        if logits is not None:
            if not sequence.num_generated:
                self._count(sequence)
                choices += self._fork(sequence)
            for choice in choices:
                self._sample(choice, logits)
        if not has_pages:
            for choice in reversed([each for each in choices if each in self.running]):
                self._preempt(choice)

    def _fork(self, first: Sequence) -> list[Sequence]:
        generation, table = first.generation, first.table
        others = [
            Sequence(generation, self.pager.fork(table), first.vocabulary, choice)
            for choice in range(1, generation.sampling.n)
        ]
        after = self.running.index(first) + 1
        self.running[after:after] = others
        return others

    def _finish(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._is_pool_full = False
        if sequence.generation.pins:
            self._unpin()
        if sequence.generation.pins and not sequence.num_pending and sequence.table.length >= PAGE_TOKENS:
            self.pager.settle(sequence.table)
            self._pinned = sequence.table
        else:
            self.pager.release(sequence.table)

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if sequence.blending:
            sequence.blending.close()
            sequence.blending = None

    def _unpin(self) -> None:
        if self._pinned:
            self.pager.release(self._pinned)
            self._pinned = None

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.pager.release(sequence.table)
        self.waiting.appendleft(sequence)
        self._is_pool_full = True

    def _will_prune(self, sequence: Sequence) -> bool:
        if self._pruner is None or sequence.table.num_pruned or sequence.generation.pins:
            return False
        return self._pruner.kept(sequence.num_prompt) < sequence.num_prompt

    def _next_stop(self, sequence: Sequence) -> int:
        """A prompt is pruned before anything after it is computed, also when a preempted sequence resumes."""
        return sequence.num_prompt if self._will_prune(sequence) else len(sequence.token_ids)

    def _prune(self, sequence: Sequence) -> bool:
        assert self._pruner is not None
        queries = np.concatenate(sequence.queries, axis=2)[:, :, -PRUNING_WINDOW:]
        sequence.queries.clear()
        keys, values = (side.astype(np.float32) for side in self.pager.read(sequence.table))
        kept = self._pruner.prune(sequence.token_ids[: sequence.num_prompt], keys, values, queries)
        return self.pager.rewrite(sequence.table, *kept)

    def _count(self, sequence: Sequence) -> None:
        """Record a hit or a miss. Its latency is the time to the first token."""
        generation = sequence.generation
        if generation.pins:
            return
        seconds = self.pager.cache.clock() - generation.origin.began_at
        if generation.cached_tokens:
            self._meter.hit(seconds, "prefix")
            self._meter.saved(
                generation.cached_tokens * self.costs.seconds_per_token, generation.cached_tokens
            )
        else:
            self._meter.miss(seconds)
