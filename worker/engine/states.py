"""The scheduler's part for layers with state: each sequence's slot, and where snapshots are taken.

Nothing is ever copied. A run of tokens reads one slot and writes another, so a snapshot is a prompt
cut into two runs, and a fork is several runs that read one slot.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from worker.engine.block_pool import common_length
from worker.engine.plan import Plan
from worker.engine.sequence import Sequence
from worker.engine.state_pool import State, StatePool
from worker.model.step import ZERO_STATE

LEAST_SAVING = 8
"""A snapshot is taken if it saves this many tokens, over all the sequences that would use it."""
_LOOKAHEAD = 256
"""How many waiting sequences a prompt is compared with."""
_COMPARED_AT_ONCE = 256


@dataclass(slots=True)
class _Progress:
    """Of a running sequence."""

    state: State | None
    """After its computed tokens."""
    last_snapshot: int
    """The length at which it last took one, or from which it started."""
    seen: int = 0
    """How much of its prompt an earlier sequence had too, by the tree of blocks."""
    after_prompt: State | None = None
    """Where each path of its labels starts."""


class States:
    def __init__(self, slots: int) -> None:
        self.pool = StatePool(slots)
        self._running: dict[Sequence, _Progress] = {}
        self._claims: dict[Sequence, State] = {}
        """The snapshot that each waiting sequence would start from."""

    def admits(self, sequences: Iterable[Sequence]) -> bool:
        """Whether all these can run at once, and leave a slot for a new snapshot.

        Claimed snapshots keep up to half the slots, since a prefix that is computed again costs
        more than a smaller batch does.
        """
        wanted = sum(each.group_size + _has_paths(each) for each in sequences)
        return wanted + min(self.pool.claimed, self.pool.size // 2) < self.pool.size

    def claim(self, sequence: Sequence) -> None:
        """On arrival. An evicted sequence claims nothing, or its eviction would free no slot."""
        self._set_claim(sequence, self._match(sequence, len(sequence.tokens) - 1))

    def unclaim(self, sequence: Sequence) -> None:
        self._set_claim(sequence, None)

    def resume(self, sequence: Sequence) -> None:
        """It has the blocks of its cached prefix. Put those of its best snapshot in their place."""
        # One that was evicted would find its own blocks, which show no branch.
        seen = min(sequence.computed, sequence.prompt_length) * (sequence.cached_tokens is None)
        snapshot = self._match(sequence, sequence.first_logits)
        sequence.blocks = list(snapshot.blocks) if snapshot else []
        sequence.computed = len(snapshot.keys) if snapshot else 0
        state = snapshot and self.pool.hold(snapshot)
        self._running[sequence] = _Progress(state, sequence.computed, seen)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        state = self._running[parent].state
        assert state
        self._running[child] = _Progress(self.pool.hold(state), parent.computed)

    def rewind(self, sequence: Sequence) -> int:
        """Take a sequence with labels back to the end of its prompt, and give that length."""
        progress = self._running[sequence]
        assert progress.state and progress.after_prompt
        self.pool.release(progress.state)
        progress.state = self.pool.hold(progress.after_prompt)
        return sequence.prompt_length

    def release(self, sequence: Sequence) -> None:
        """Its state stays as a snapshot: for a chat's next turn, or for itself if it is evicted."""
        progress = self._running.pop(sequence)
        state, length = progress.state, sequence.computed
        if state and progress.after_prompt:
            self.pool.release(state)
            state, length = progress.after_prompt, sequence.prompt_length
        if state:
            # Nothing ever goes on from a beam that its search has passed.
            if length >= LEAST_SAVING and not sequence.parked:
                self.pool.keep(state, sequence.adapter, sequence.blocks, length)
            self.pool.release(state)

    def has_room(self, sequence: Sequence, count: int) -> bool:
        """Whether there are slots to compute its next `count` tokens. Snapshots need none."""
        progress = self._running[sequence]
        needs_own = progress.state is None or progress.state.ref_count > 1
        enters_path = _has_paths(sequence) and sequence.computed + count > sequence.prompt_length
        return needs_own + (enters_path and not progress.after_prompt) <= self.pool.available

    def has_room_for_drafts(self) -> bool:
        return self.pool.available > self.pool.claimed

    def draft_slots(self, sequence: Sequence) -> tuple[int, int]:
        """A state cannot be rewound, so a draft reads the sequence's and writes a spare slot."""
        state, spare = self._running[sequence].state, self.pool.allocate()
        assert state
        self.pool.release(spare)
        return state.slot, spare.slot

    def add(self, plan: Plan, sequence: Sequence, count: int, waiting: Iterable[Sequence]) -> None:
        """Plan its next `count` tokens, as runs that end wherever a state is to be kept."""
        progress, end = self._running[sequence], sequence.computed + count
        if sequence.computed < sequence.prompt_length:
            for length, users in self._snapshots_wanted(sequence, end, waiting).items():
                state = self._run(plan, sequence, length)
                self.pool.keep(state, sequence.adapter, sequence.blocks, length)
                progress.last_snapshot = length
                for user in users:
                    self._set_claim(user, state)
        if _has_paths(sequence) and end > sequence.prompt_length and not progress.after_prompt:
            progress.after_prompt = self.pool.hold(
                self._run(plan, sequence, sequence.prompt_length)
            )
        self._run(plan, sequence, end)

    def _run(self, plan: Plan, sequence: Sequence, end: int) -> State:
        """Gives the state after `end` tokens."""
        progress = self._running[sequence]
        if end > sequence.computed:
            # Runs take effect in order, so a slot can be given away as soon as it has been read.
            if source := progress.state:
                self.pool.release(source)
            progress.state = self.pool.allocate()
            slots = (source.slot if source else ZERO_STATE, progress.state.slot)
            plan.add(sequence, end - sequence.computed, slots)
        assert progress.state
        return progress.state

    def _snapshots_wanted(
        self, sequence: Sequence, end: int, waiting: Iterable[Sequence]
    ) -> dict[int, list[Sequence]]:
        """Lengths up to `end`, in order, each with the waiting sequences that share so much."""
        progress, start = self._running[sequence], sequence.computed
        branches = {
            other: length
            for other in islice(waiting, _LOOKAHEAD)
            if (length := _usable_length(sequence, other)) > max(start, self._claimed_length(other))
        }
        wanted, last = {}, progress.last_snapshot
        for length in sorted({*branches.values(), progress.seen}):
            if start < length <= end:
                users = [other for other, usable in branches.items() if usable >= length]
                # What two prompts have had in common, a third is likely to bring.
                if (length - last) * max(len(users), 1) >= LEAST_SAVING:
                    wanted[length], last = users, length
        # For the same prompt again, which has to compute its last token for the logits.
        length = sequence.prompt_length - 1
        if max(start, last + LEAST_SAVING - 1) < length <= end and self._has_spare_slots():
            wanted[length] = []
        return wanted

    def _has_spare_slots(self) -> bool:
        return self.pool.available - self.pool.claimed > self.pool.size // 2

    def _match(self, sequence: Sequence, longest: int) -> State | None:
        if sequence.labels:  # It has to pass the end of its prompt.
            longest = min(longest, sequence.prompt_length)
        return self.pool.match(sequence.cache_keys(0, longest), sequence.adapter)

    def _claimed_length(self, sequence: Sequence) -> int:
        return len(self._claims[sequence].keys) if sequence in self._claims else 0

    def _set_claim(self, sequence: Sequence, snapshot: State | None) -> None:
        if old := self._claims.pop(sequence, None):
            old.claims -= 1
        if snapshot:
            self._claims[sequence] = snapshot
            snapshot.claims += 1


def _has_paths(sequence: Sequence) -> bool:
    """Whether it has a label of several tokens, and so computes beyond its prompt and returns."""
    return sequence.labels is not None and len(sequence.labels.trie.nodes) > 1


def _usable_length(sequence: Sequence, other: Sequence) -> int:
    """How much of the sequence's prompt `other` could skip. 0 if none that is yet to compute."""
    ahead = slice(sequence.computed, sequence.computed + 1)
    if other.adapter != sequence.adapter or other.tokens[ahead] != sequence.tokens[ahead]:
        return 0
    shared = _shared_length(sequence, other)
    if other.sampling.score_prompt and sequence.sampling.score_prompt:
        # The blocks will have the shared scores. The next comes from the last shared token.
        return min(shared, max(shared - 1, other.first_logits))
    return min(shared, other.first_logits, other.prompt_length if other.labels else shared)


def _shared_length(sequence: Sequence, other: Sequence) -> int:
    for start in range(0, sequence.prompt_length, _COMPARED_AT_ONCE):
        stop = min(start + _COMPARED_AT_ONCE, sequence.prompt_length)
        own, others = sequence.cache_keys(start, stop), other.cache_keys(start, stop)
        if own != others:
            return start + common_length(own, others)
    return sequence.prompt_length
