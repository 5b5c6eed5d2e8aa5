"""A step under construction: the tokens that each sequence adds, and where they go in the pool."""

from dataclasses import replace

import numpy as np

from worker.engine.block_pool import Block, BlockPool, blocks_for
from worker.engine.labels import Node
from worker.engine.score import Score
from worker.engine.sequence import Sequence
from worker.engine.windows import Windows
from worker.model.step import BLOCK_SIZE, ImageRun, Indices, Step


def blocks_needed(sequence: Sequence, count: int) -> int:
    """How many blocks must be allocated to compute the sequence's next `count` tokens."""
    return blocks_for(sequence.computed + count) - len(sequence.blocks) + _diverges(sequence)


def spare_slots(sequence: Sequence) -> int:
    """How many more tokens its last block can take."""
    return 0 if _diverges(sequence) else -sequence.computed % BLOCK_SIZE


def _diverges(sequence: Sequence) -> bool:
    """Whether its last block goes on with another sequence's tokens, and so must be copied."""
    offset = sequence.computed % BLOCK_SIZE
    return offset > 0 and len(sequence.blocks[-1].tokens) > offset


class Plan:
    def __init__(self, pool: BlockPool, adapter: int = 0, windows: Windows | None = None) -> None:
        self.adapter = adapter
        self.sequences: list[Sequence] = []
        self.sampled: list[Sequence] = []
        """The sequences that get a token. The step's first logit rows are theirs."""
        self.scores: list[Score] = []
        """The scores to fill, from the next logit rows."""
        self.label_nodes: list[tuple[Sequence, Node]] = []
        """The nodes of label tries that the logit rows after those belong to."""
        self.drafts: dict[Sequence, list[int]] = {}
        """Draft tokens for speculative decoding. The last logit rows are theirs."""
        self._pool, self._windows = pool, windows
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._slots: list[int] = []
        self._starts = [0]
        self._tables: list[list[int]] = []
        self._sampled_rows: list[int] = []
        self._scored_rows: list[int] = []
        self._label_rows: list[int] = []
        self._draft_rows: list[int] = []
        self._images: list[ImageRun] = []
        self._states: list[tuple[int, int]] = []
        self._source_by_target: dict[int, int] = {}
        self._held_blocks: list[Block] = []

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def logit_rows(self) -> int:
        return len(self.sampled) + len(self.scores) + len(self.label_nodes)

    def add(self, sequence: Sequence, count: int, states: tuple[int, int] | None = None) -> None:
        """Take the sequence's next `count` tokens. The pool must have `blocks_needed` to give.

        `states` are the slots that layers with state read before these tokens and write after.
        """
        if states:
            self._states.append(states)
        if _diverges(sequence):
            self._copy_last_block(sequence)
        start, end = sequence.computed, sequence.computed + count
        # The logits at one position score the token at the next.
        for position in range(sequence.unscored.start - 1, min(end, len(sequence.tokens) - 1)):
            self._scored_rows.append(len(self._tokens) + position - start)
            self.scores.append(sequence.new_score(sequence.tokens[position + 1]))
            sequence.scores.append(self.scores[-1])
        if sequence.labels and (positions := range(sequence.first_logits, end)):
            self._label_rows += (len(self._tokens) + position - start for position in positions)
            self.label_nodes += ((sequence, node) for node in sequence.labels.take(len(positions)))
        self._images += sequence.image_runs(range(start, end), len(self._tokens))
        while sequence.computed < end:
            offset = sequence.computed % BLOCK_SIZE
            if offset == 0:
                self._append_block(sequence)
            block = sequence.blocks[-1]
            stop = min(end, sequence.computed + BLOCK_SIZE - offset)
            tokens = sequence.tokens[sequence.computed : stop]
            scores = [sequence.score_at(position) for position in range(sequence.computed, stop)]
            self._pool.write(block, sequence.cache_keys(sequence.computed, stop), scores)
            slot = block.number * BLOCK_SIZE + offset
            self._slots += range(slot, slot + len(tokens))
            self._tokens += tokens
            sequence.computed = stop
        self.follow_window(sequence)
        self.sequences.append(sequence)
        self._end_run(sequence, range(start, end))
        if end == len(sequence.tokens) and not sequence.labels:
            self.sampled.append(sequence)
            self._sampled_rows.append(len(self._tokens) - 1)

    def add_draft(
        self, sequence: Sequence, tokens: list[int], states: tuple[int, int] | None
    ) -> None:
        """Call this last. They use `spare_slots`, and enter the prefix cache only if accepted."""
        if states:
            self._states.append(states)
        start, first_row = sequence.computed, len(self._tokens)
        slot = sequence.blocks[-1].number * BLOCK_SIZE + start % BLOCK_SIZE
        self.drafts[sequence] = tokens
        self._tokens += tokens
        self._slots += range(slot, slot + len(tokens))
        self._draft_rows += range(first_row, len(self._tokens))
        self._end_run(sequence, range(start, start + len(tokens)))

    def release_on_close(self, blocks: list[Block]) -> None:
        """The step reads them, so none of its sequences may be given them to write."""
        self._held_blocks += blocks

    def follow_window(self, sequence: Sequence) -> None:
        """After the step, give back the pages that the sequence can no longer see."""
        if self._windows:
            self.release_on_close(self._windows.follow(sequence))

    def close(self) -> Step:
        self._pool.release(self._held_blocks)
        tables = np.zeros((len(self._tables), max(map(len, self._tables), default=0)), np.int64)
        for row, table in zip(tables, self._tables, strict=True):
            row[: len(table)] = table
        copies = [(source, target) for target, source in self._source_by_target.items()]
        rows = self._sampled_rows + self._scored_rows + self._label_rows + self._draft_rows
        step = Step(
            tokens=_indices(self._tokens),
            positions=_indices(self._positions),
            slots=_indices(self._slots),
            starts=_indices(self._starts),
            block_tables=tables,
            copies=np.array(copies, np.int64).reshape(-1, 2),
            logit_rows=_indices(rows),
            states=np.array(self._states, np.int64).reshape(-1, 2),
            adapter=self.adapter,
            images=tuple(self._images),
        )
        if self.drafts and not self._states:
            step = self._join_drafts(step)
        return replace(step, pages=self._windows.pages(step)) if self._windows else step

    def _join_drafts(self, step: Step) -> Step:
        """Make each draft the end of its sequence's run, so that attention reads the pool once."""
        runs = {sequence: run for run, sequence in enumerate(self.sequences)}
        owners = [*range(len(self.sequences)), *(runs[sequence] for sequence in self.drafts)]
        run_of_row = np.repeat(owners, np.diff(step.starts))
        order = np.argsort(run_of_row, kind="stable")
        moved = np.argsort(order)
        images = [
            run._replace(rows=range(moved[run.rows[0]], moved[run.rows[-1]] + 1))
            for run in step.images
        ]
        return replace(
            step,
            tokens=step.tokens[order],
            positions=step.positions[order],
            slots=step.slots[order],
            starts=np.append(0, np.bincount(run_of_row).cumsum()),
            block_tables=step.block_tables[: len(self.sequences)],
            logit_rows=moved[step.logit_rows],
            images=tuple(images),
        )

    def _end_run(self, sequence: Sequence, positions: range) -> None:
        self._positions += positions
        self._starts.append(len(self._tokens))
        self._tables.append([block.number for block in sequence.blocks])

    def _append_block(self, sequence: Sequence) -> Block:
        block = self._pool.allocate(sequence.blocks[-1] if sequence.blocks else None, self.adapter)
        sequence.blocks.append(block)
        if self._windows:
            self.release_on_close(self._windows.attach(block))
        return block

    def _copy_last_block(self, sequence: Sequence) -> None:
        shared = sequence.blocks.pop()
        own = self._append_block(sequence)
        length = sequence.computed % BLOCK_SIZE
        self._pool.write(own, shared.tokens[:length], shared.scores[:length])
        self.release_on_close([shared])
        for offset in range(length):
            source = shared.number * BLOCK_SIZE + offset
            origin = self._source_by_target.get(source, source)
            self._source_by_target[own.number * BLOCK_SIZE + offset] = origin


def _indices(values: list[int]) -> Indices:
    return np.array(values, np.int64)
