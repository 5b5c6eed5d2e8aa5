"""Decides which sequences run in each step, and which are evicted when the pool is full."""

from collections import deque
from dataclasses import dataclass
from itertools import chain, islice, takewhile

from worker.engine.block_pool import BlockPool, blocks_for
from worker.engine.drafts.drafter import Drafter
from worker.engine.plan import Plan, blocks_needed, spare_slots
from worker.engine.sequence import Sequence
from worker.engine.states import States
from worker.engine.windows import Windows
from worker.model.reach import WindowLayout
from worker.model.step import BLOCK_SIZE


@dataclass(frozen=True, kw_only=True)
class Limits:
    step_tokens: int
    sequences: int
    """How many run at once. The choices of one prompt are admitted together, however many."""
    logit_rows: int = 256
    """Each is as long as the vocabulary, so they are most of a scoring step's memory."""
    stages: int = 1
    """Decoding sequences are divided among this many steps, so that each stage has one."""
    step_overhead: int = 0
    """A first guess at a step's fixed cost, in tokens, which drafts save. With 0 there are none."""


class Scheduler:
    """First come, first served, urgent sequences before the rest.

    The running sequence that came last is the first to be evicted, and is recomputed later from
    whatever the cache has kept. So the one that came first always makes progress.
    """

    def __init__(
        self,
        pool: BlockPool,
        limits: Limits,
        state_slots: int = 0,
        windows: WindowLayout | None = None,
    ) -> None:
        self.pool = pool
        self.states = States(state_slots) if state_slots else None
        self.windows = windows and Windows(pool, windows)
        self.pages_a_block = windows.groups if windows else 1
        """The pool counts pages, of which a block takes several until it leaves a window."""
        self.limits = limits
        overhead = limits.step_overhead
        self.drafter = Drafter(overhead, recomputes=bool(self.states)) if overhead else None
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.evictions = 0
        self._last_adapter = 0

    @property
    def longest_sequence(self) -> int:
        """One block is kept back, for the copy of a block that is shared."""
        blocks = self.pool.size // self.pages_a_block - 1
        return (self.windows.layout.most_blocks(blocks) if self.windows else blocks) * BLOCK_SIZE

    def add(self, sequence: Sequence) -> None:
        place = _urgent_count(self.waiting) if sequence.urgent else len(self.waiting)
        self._enqueue(place, sequence)
        if self.states:
            self.states.claim(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that has ended or is no longer wanted, wherever it is."""
        if self.drafter:
            self.drafter.forget(sequence)
        if sequence.blocks:
            self.running.remove(sequence)
            self._release(sequence)
        elif sequence.queued:
            self._dequeue(sequence)

    def reset(self) -> None:
        """After a step that failed: forget the cache and the scores that it was to fill."""
        while self.running:
            self._evict_last()
        self.pool = BlockPool(self.pool.size)
        self.windows = self.windows and Windows(self.pool, self.windows.layout)
        self.states = self.states and States(self.states.pool.size)
        for sequence in self.waiting:
            sequence.scores = list(takewhile(lambda s: s.logprob is not None, sequence.scores))
            if sequence.labels:
                sequence.labels.planned = len(sequence.labels.logprobs)
                sequence.follow_labels()

    def fork(self, parent: Sequence) -> list[Sequence]:
        """Start the other choices of a sequence whose prompt has just been computed."""
        forks, parent.forks = parent.forks, []
        for fork in forks:
            fork.tokens, fork.scores = list(parent.tokens), list(parent.scores)
            self._share(parent, fork)
        if forks:
            place = self.running.index(parent) + 1
            self.running[place:place] = forks
        return forks

    def branch(self, parent: Sequence, child: Sequence) -> None:
        """Start a sequence that has the tokens of a parked beam, and one more."""
        if not parent.blocks:
            child.blocks = []
            self._requeue(child)
            return
        self._share(parent, child)
        self.running.insert(self.running.index(parent), child)

    def _share(self, parent: Sequence, child: Sequence) -> None:
        child.blocks, child.computed = list(parent.blocks), parent.computed
        self.pool.hold(child.blocks)
        if self.windows:
            self.windows.fork(parent, child)
        if self.states:
            self.states.fork(parent, child)

    def _backtrack(self, sequence: Sequence, plan: Plan) -> None:
        """Branch off a path of labels that is wholly planned, at the next node's parent.

        The sequence becomes that branch itself. So however many labels it has, it holds the blocks
        of one between steps. A state cannot be rewound, so with one it goes back to its prompt.
        """
        sequence.follow_labels()
        sequence.computed = self.states.rewind(sequence) if self.states else sequence.first_logits
        kept = blocks_for(sequence.computed)
        plan.release_on_close(sequence.blocks[kept:])
        del sequence.blocks[kept:]
        plan.follow_window(sequence)

    def schedule(self) -> Plan:
        """The plan is empty only if there is nothing to do but wait for steps in flight."""
        self._evict_for_urgent()
        # With nothing else running, parked beams hold the memory that their waiting siblings need.
        while self.waiting and self.running and all(each.parked for each in self.running):
            if self._fits(self.waiting[0]):
                break
            self._evict_last()
        # A step has one adapter, and the adapters go round-robin.
        wanted = {sequence.adapter for sequence in chain(self.running, islice(self.waiting, 1))}
        plan = Plan(self.pool)
        for adapter in sorted(wanted, key=lambda each: (each <= self._last_adapter, each)):
            if plan := self._schedule(adapter):
                self._last_adapter = adapter
                break
        self._add_drafts(plan)
        return plan

    def accept_draft_token(self, sequence: Sequence) -> None:
        """Its last token matched the draft, whose keys and values it keeps if it can.

        Otherwise the token is left for the next step to compute. A state has not taken the draft
        in, and in a pipeline a later step may have given the draft's slots to another sequence.
        """
        if self.states or sequence.computed < len(sequence.tokens) - 1 or not spare_slots(sequence):
            return
        score = sequence.score_at(sequence.computed)
        self.pool.write(sequence.blocks[-1], sequence.tokens[-1:], [score])
        sequence.computed += 1

    def _add_drafts(self, plan: Plan) -> None:
        limits, states = self.limits, self.states
        room = min(limits.step_tokens - len(plan), limits.logit_rows - plan.logit_rows)
        if not self.drafter or room <= 0 or (states and not states.has_room_for_drafts()):
            return
        most = {each: count for each in plan.sampled if (count := _longest_draft(each)) > 0}
        for sequence, tokens in self.drafter.draft(most, len(plan), room).items():
            plan.add_draft(sequence, tokens, states.draft_slots(sequence) if states else None)

    def _schedule(self, adapter: int) -> Plan:
        plan = Plan(self.pool, adapter, self.windows)
        decodes = -(-sum(s.adapter == adapter for s in self.running) // self.limits.stages)
        # Evictions shorten the list from its end, so they never touch what is already planned.
        for sequence in self.running:
            if sequence.adapter != adapter or sequence.in_flight or sequence.parked:
                continue
            if sequence.computed == len(sequence.tokens) - 1 and (decodes := decodes - 1) < 0:
                continue
            if not self._advance(sequence, plan):
                return plan
        while self._can_admit(plan) and self._admit():
            self._dequeue(sequence := self.waiting[0])
            self.running.insert(
                _urgent_count(self.running) if sequence.urgent else len(self.running), sequence
            )
            if not self._advance(sequence, plan):
                break
        return plan

    def _can_admit(self, plan: Plan) -> bool:
        fits = len(plan) < self.limits.step_tokens and plan.logit_rows < self.limits.logit_rows
        return fits and bool(self.waiting) and self.waiting[0].adapter == plan.adapter

    def _advance(self, sequence: Sequence, plan: Plan) -> bool:
        """Plan as much of the sequence as fits in the step. Say whether that was all."""
        count = self._room_for(sequence, plan)
        if count == 0:
            return False
        while not self._has_memory(sequence, count):
            if self.windows and count > 1 and sequence is self.running[-1]:
                count //= 2  # It may yet fit in parts, since each part frees window pages.
            elif self.running[-1].in_flight or self._evict_last() is sequence:
                return False
        self._add(plan, sequence, count)
        while sequence.in_flight and sequence.labels and sequence.labels.next_node:
            self._backtrack(sequence, plan)
            count = self._room_for(sequence, plan)
            # Nothing is evicted for it, since the blocks of its earlier paths are free next step.
            if count == 0 or not self._has_memory(sequence, count):
                return False
            self._add(plan, sequence, count)
        return sequence.in_flight

    def _has_memory(self, sequence: Sequence, count: int) -> bool:
        if self.states and not self.states.has_room(sequence, count):
            return False
        return blocks_needed(sequence, count) * self.pages_a_block <= self.pool.available

    def _add(self, plan: Plan, sequence: Sequence, count: int) -> None:
        if self.states:
            self.states.add(plan, sequence, count, self.waiting)
        else:
            plan.add(sequence, count)

    def _room_for(self, sequence: Sequence, plan: Plan) -> int:
        """How many of its tokens the step can still take."""
        limits = self.limits
        end = min(len(sequence.tokens), sequence.first_logits + limits.logit_rows - plan.logit_rows)
        return min(end - sequence.computed, limits.step_tokens - len(plan))

    def _admit(self) -> bool:
        """Give the first waiting sequence its cached prefix, if the whole sequence fits."""
        sequence = self.waiting[0]
        if not self._under_sequence_limit(sequence):
            return False
        self._take_from_cache(sequence)
        self.pool.hold(sequence.blocks)
        needed = blocks_needed(sequence, len(sequence.tokens) - sequence.computed)
        if self.running and not self._has_room(sequence, needed):
            self._release(sequence)
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        return True

    def _take_from_cache(self, sequence: Sequence) -> None:
        keys = sequence.cache_keys(0, len(sequence.tokens))
        blocks, length = self.pool.match(keys, sequence.adapter)
        for position in range(sequence.unscored.start, length):
            score = blocks[position // BLOCK_SIZE].scores[position % BLOCK_SIZE]
            if score is None or score.width < (sequence.sampling.top_logprobs or 0):
                break
            sequence.scores.append(score)
        # The cache holds no logits, so the first position whose logits are needed is computed.
        sequence.computed = min(length, sequence.first_logits)
        sequence.blocks = blocks[: blocks_for(sequence.computed)]
        if self.windows:
            self.windows.resume(sequence, length)
        if self.states:
            self.states.resume(sequence)

    def _under_sequence_limit(self, sequence: Sequence) -> bool:
        taken = sum(other.group_size for other in self.running)
        if taken and self.states and not self.states.admits([*self.running, sequence]):
            return False
        return not taken or taken + sequence.group_size <= self.limits.sequences

    def _fits(self, sequence: Sequence) -> bool:
        """Whether it would be admitted even if the cache had none of it."""
        needed = blocks_for(len(sequence.tokens)) + 1
        return self._under_sequence_limit(sequence) and self._has_room(sequence, needed)

    def _has_room(self, sequence: Sequence, blocks: int) -> bool:
        pages = self.windows.peak_pages(blocks, self.limits.step_tokens) if self.windows else blocks
        return pages + self._headroom(sequence) * self.pages_a_block <= self.pool.available

    def _headroom(self, sequence: Sequence) -> int:
        """Blocks left for growth, without which a new sequence would be evicted again at once."""
        return len(self.running) // 2 + sequence.group_size - 1

    def _evict_for_urgent(self) -> None:
        while self.waiting and self.waiting[0].urgent and self.running:
            if self._fits(self.waiting[0]) or self.running[-1].urgent or self.running[-1].in_flight:
                return
            self._evict_last()

    def _evict_last(self) -> Sequence:
        sequence = self.running.pop()
        self._release(sequence)
        if not sequence.parked:
            self._requeue(sequence)
        self.evictions += 1
        return sequence

    def _requeue(self, sequence: Sequence) -> None:
        self._enqueue(0 if sequence.urgent else _urgent_count(self.waiting), sequence)

    def _enqueue(self, place: int, sequence: Sequence) -> None:
        sequence.queued = True
        self.waiting.insert(place, sequence)

    def _dequeue(self, sequence: Sequence) -> None:
        sequence.queued = False
        self.waiting.remove(sequence)
        if self.states:
            self.states.unclaim(sequence)

    def _release(self, sequence: Sequence) -> None:
        if self.states:
            self.states.release(sequence)
        if self.windows:
            self.windows.release(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0


def _longest_draft(sequence: Sequence) -> int:
    if sequence.finish_reason or sequence.forks or sequence.sampling.num_beams > 1:
        return 0
    return min(sequence.sampling.max_tokens - sequence.generated - 1, spare_slots(sequence))


def _urgent_count(sequences: deque[Sequence] | list[Sequence]) -> int:
    """Urgent sequences stand first in both `waiting` and `running`."""
    return next((i for i, other in enumerate(sequences) if not other.urgent), len(sequences))
