"""One file, from its lines to its results. Only what no earlier run answered is sent."""

import sys
import time
from collections.abc import Set
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from pathlib import Path

from inferq.client import Client
from inferq.data.counts import Counts
from inferq.data.lines import Input
from inferq.data.pooling import Kinds, for_its_model, is_bare_row
from inferq.protocol.errors import InferqError
from inferq.protocol.records import Batch
from inferq.protocol.worker_options import WorkerOptions
from inferq.runs.batches import batch_file, input_metadata, model_kinds, raise_if_refused
from inferq.runs.destinations import Destination, FileDestination
from inferq.runs.folders import RUNS_FOLDER
from inferq.runs.history import LEFT_OUT_FIELD, RunHistory
from inferq.runs.progress import ProgressDisplay, worker_warnings
from inferq.runs.reuse.answers import Answers
from inferq.runs.reuse.cache import AnswerCache, open_cache
from inferq.runs.reuse.groups import GROUP_SIZES, ROWS_FIELD, grouped, in_rows
from inferq.runs.reuse.identity import Weights, coordinator_key, model_key, run_key
from inferq.runs.reuse.interrupted import CACHE_KEY_FILE, collect_batches, collect_folders
from inferq.runs.reuse.keyed_spool import KeyedSpool
from inferq.runs.summary import Summary
from inferq.runs.targets import SharedTarget, StartCoordinator, Target, private_target
from inferq.runs.trials.trial import Trial
from inferq.runs.waiting import look_again, outlast_outage, pause_after
from inferq.terminal import say

_ADVICE = "Run again to resume."
_KEEP_SECONDS = 2
"""How often new answers are copied to the cache, where other runs see them."""


def run_file(
    input: Input,
    destination: Destination,
    options: WorkerOptions | None,
    *,
    shared: Client | None,
    data_dir: Path,
    start_coordinator: StartCoordinator,
    fresh: bool = False,
    is_own: bool = False,
) -> Summary:
    """Run on the `shared` coordinator, or else on a private one with a folder in `data_dir`.

    `is_own` says that the only worker of `shared` was started with `options`. It then shares its
    answers with private runs.
    """
    with closing(KeyedSpool()) as spool, ExitStack() as stack:
        spool.add_lines(input.source, input.lines)
        destination.check(input, spool)
        own = options if is_own or not shared else None
        if own:
            advice = (
                f"--model is {own.model!r}. It fills in only lines that name no model; "
                "--served-name gives it another name."
            )
            _check_models(input, spool.models, set(own.names), advice)
            cache_key, subject = model_key(own), own.model
        elif shared:
            cache_key, subject = coordinator_key(shared), shared.address
        else:
            raise InferqError("Name a model with --model, or a coordinator with --url.")
        cache = stack.enter_context(open_cache(data_dir, cache_key, subject))
        trial = None
        if input.rest is not None:
            trial = Trial(spool.first_line, input.rest, data_dir, cache_key)
        run = _Run(input, spool, cache, options, fresh, trial)
        try:
            if own and not fresh:
                collect_folders(data_dir / RUNS_FOLDER, cache, own, start_coordinator)
            if shared:
                run.on_shared(shared, own)
            elif own:
                run.on_private(data_dir / RUNS_FOLDER, own, start_coordinator, cache_key)
        except (KeyboardInterrupt, SystemExit):
            say("Stopping. Run the same command again to resume.")
            raise
        counts = _write_trial(trial, spool, destination) if trial else destination.write(spool)
        for note in counts.notes(input.source):
            say(note)
        if not own and (left_out := sum(spool.unanswered().values())):
            say(f"No worker serves {left_out:,} of the lines. Start one, and run this again.")
        if estimate := trial.finish(counts) if trial else None:
            say(str(estimate))
        return replace(run.summary(counts), estimate=estimate)


def _write_trial(trial: Trial, spool: KeyedSpool, destination: Destination) -> Counts:
    """Rows that are shown on a terminal are not also written to it."""
    table = None if spool.layout is None or not sys.stderr.isatty() else spool.table()
    if table and isinstance(destination, FileDestination) and destination.is_terminal:
        trial.show(table, in_full=True)
        return table.counts
    counts = destination.write(spool)
    trial.show(table)
    return counts


def _check_models(input: Input, wanted: Set[str], served: Set[str], advice: str) -> None:
    input.columns.check_models(served, wanted)
    if wanted and not wanted & served:
        names = ", ".join(f"{name!r:.300}" for name in sorted(wanted)[:3])
        raise InferqError(f"The file asks for the model {names}, but {advice}")


class _Run:
    """Sees the spool's lines through to the end, and puts their results in it."""

    _target: Target
    _history: RunHistory

    def __init__(
        self,
        input: Input,
        spool: KeyedSpool,
        cache: AnswerCache,
        options: WorkerOptions | None,
        fresh: bool,
        trial: Trial | None,
    ) -> None:
        self._input = input
        self._spool = spool
        self._cache = cache
        self._key = run_key(spool.digest, options)
        self._dtype = options.dtype if options else WorkerOptions.dtype
        self._fresh = fresh
        self._trial = trial
        self._answers = Answers(spool, cache, None)
        self._url: str | None = None
        """Where its batches stay when it ends. None if they are in its folder."""
        self._last: Batch | None = None
        """The last batch that this process followed."""
        self._warned: set[str] = set()
        self._seconds = 0.0
        """Those during which the run had a worker."""
        self._group_sizes = chain(GROUP_SIZES, repeat(1))

    def on_private(
        self, runs: Path, options: WorkerOptions, start: StartCoordinator, cache_key: str
    ) -> None:
        if not self._fresh:
            self._answers.reuse_kept()
            if self._has_nothing_left(set(options.names)):
                return self._announce()
        folder = runs / self._key
        with private_target(folder, options, start, self._fresh) as self._target:
            client = self._target.client
            (folder / CACHE_KEY_FILE).write_text(cache_key)
            self._cache.open_folder(folder.name)
            self._history = RunHistory(client, self._key, self._fresh)
            self._reuse_history()
            if (batch := self._unfinished()) and self._left(batch) > self._count_unanswered():
                client.cancel_batch(batch.id)  # Other runs have answered some of its lines since.
                self._history = RunHistory(client, self._key, fresh=True)
            self._finish()
            self._cache.close_folder(folder.name)

    def on_shared(self, client: Client, own: WorkerOptions | None) -> None:
        self._target, self._url = SharedTarget(client, self._dtype), client.address
        self._history = RunHistory(client, self._key, self._fresh)
        ours = {batch.id for batch in self._history.batches}
        for batch in collect_batches(client, self._cache, by_weights=not own):
            if batch.id not in ours:
                say(f"Your earlier run's {batch.id} is still running; `inferq cancel` ends it.")
        self._answers.weights = None if own else self._read_weights()
        if not self._fresh:
            self._answers.reuse_kept()
            self._reuse_history()
            if self._spool.count_reused():
                self._wait_for_weights()
            if self._has_nothing_left(set(own.names) if own else None):
                self._announce()
                return self._close()
        try:
            self._finish()
        except (KeyboardInterrupt, SystemExit):
            if own and self._last:  # Its coordinator may not outlive this.
                with suppress(InferqError):
                    self._answers.take_new(client, client.batch(self._last.id))
            raise

    def summary(self, counts: Counts) -> Summary:
        last, tokens = self._last, self._answers.new_tokens
        return Summary.of(
            counts,
            batch_id=last.id if last else self._spool.last_reused_batch(),
            status=last.status if last else "completed",
            seconds=self._seconds,
            tokens_per_second=tokens / self._seconds if self._seconds else 0,
            reused=self._spool.count_reused(),
        )

    def _finish(self) -> None:
        # Where answers are lost, failures in their place would replace a good output.
        batches = self._history.batches
        is_lost = self._answers.has_other_weights or any(b.output_deleted for b in batches)
        if batch := self._unfinished():
            self._announce()
        else:
            if is_lost or not self._spool.count_reused():
                self._require_worker({model for model in self._spool.unanswered() if model})
            elif not batches:
                self._require_worker(self._spool.models)
            if self._fresh:
                self._answers.forget_kept()
            batch = self._start_batch()
            self._announce()
        while batch:
            batch = self._last = self._history.batches[-1] = self._follow(batch)
            raise_if_refused(self._input.source, batch)
            if batch.status != "completed":
                if ROWS_FIELD in (batch.metadata or {}):
                    self._spool.fail_the_rest(f"The batch ended as {batch.status} before this row.")
                break
            self._confirm_weights()
            batch = self._start_batch()
        self._close()

    def _close(self) -> None:
        """Ask what is left to ask while there is a coordinator."""
        self._print_warnings()
        if self._trial:
            self._trial.ask_for_prompt(self._target.client)

    def _announce(self) -> None:
        self._input.columns.announce()
        if done := self._spool.count_reused():
            say(f"Resuming with {done:,} of {self._spool.total:,} lines done; --fresh starts over.")

    def _has_nothing_left(self, served: set[str] | None) -> bool:
        return self._spool.count_reused() > 0 and self._spool.refuse_the_rest(served)

    def _count_unanswered(self) -> int:
        return sum(self._spool.unanswered().values())

    def _unfinished(self) -> Batch | None:
        return next((batch for batch in self._history.batches[-1:] if not batch.ended), None)

    @staticmethod
    def _left(batch: Batch) -> int:
        return batch.request_counts.total - batch.request_counts.ended

    def _reuse_history(self) -> None:
        for batch in self._history.batches:
            self._answers.reuse_batch(self._target.client, batch, self._url)

    def _read_weights(self) -> dict[str, Weights]:
        workers = outlast_outage(self._target.client.workers, _ADVICE)
        return {model: Weights.of(model, workers) for model in self._spool.models}

    def _wait_for_weights(self) -> None:
        """A worker that is being replaced may come back with other weights."""
        target, weights = self._target, self._answers.weights or {}
        models = {model for model, known in weights.items() if known.fingerprints}
        if absent := {model for model in models if not weights[model].is_live}:
            say(f"Looking for a worker of {min(absent)!r:.300}, in case its weights have changed.")
        target.served_models(models)
        start = time.monotonic()
        while absent:
            workers = outlast_outage(target.client.workers, _ADVICE)
            loading = {model for w in workers if w.status == "loading" for model in w.models}
            absent = {m for m in absent & loading if not Weights.of(m, workers).is_live}
            if absent:
                pause_after(time.monotonic() - start)
        self._confirm_weights()

    def _confirm_weights(self) -> None:
        """Until a model has a worker, as with a launcher, its last one's weights are assumed."""
        assumed = self._answers.weights or {}
        if self._fresh or all(known.is_live for known in assumed.values()):
            return
        weights = self._read_weights()
        if any(
            not known.is_live and known.fingerprints != weights[model].fingerprints
            for model, known in assumed.items()
        ):
            self._answers.change_weights(weights)
            self._answers.reuse_kept()
            self._reuse_history()

    def _require_worker(self, wanted: Set[str]) -> None:
        served = self._target.served_models(wanted)
        advice = (
            f"the workers at {self._target.client.url} serve "
            f"{', '.join(sorted(served)) or 'nothing'}. "
            "Start a worker, or queue the file with `inferq submit`."
        )
        _check_models(self._input, wanted, served, advice)

    def _start_batch(self) -> Batch | None:
        """Send the lines that have no result, and whose model has a worker."""
        target, input = self._target, self._input
        if not (counts := self._spool.unanswered()):
            return None
        served = target.served_models({model for model in counts if model is not None})

        # A line that no worker could take would wait for ever. The spool fails it instead.
        if not (models := {model for model in counts if model is None or model in served}):
            return None
        metadata = input_metadata(input)
        if left_out := sum(count for model, count in counts.items() if model not in models):
            metadata[LEFT_OUT_FIELD] = str(left_out)
        kinds = self._model_kinds() if self._spool.layout else {}
        lines = (
            (for_its_model(line, kinds), key)
            for line, key in self._spool.unanswered_with_keys()
            if line.model in models
        )
        with batch_file(grouped(lines, next(self._group_sizes)), with_rows=False) as file:
            file_id = file.upload(target.client, input.source)
        if file.lines < (rows := sum(counts[model] for model in models)):
            metadata[ROWS_FIELD] = str(rows)
        batch = self._history.add(file_id, file.endpoint, metadata)
        self._cache.note_batch(batch, self._url, is_new=True)
        return batch

    def _model_kinds(self) -> Kinds:
        """Only a worker can tell, so rows that a classifier could take wait for one that loads."""
        target, start = self._target, time.monotonic()
        rows = (line for line in self._spool.unanswered_lines() if "fault" not in (line.row or ()))
        if (first := next(rows, None)) and is_bare_row(first):
            loading = partial(target.loading, self._spool.models)
            with ProgressDisplay() as display:
                while reason := outlast_outage(loading, _ADVICE):
                    display.show_wait(reason)
                    pause_after(time.monotonic() - start)
        return outlast_outage(partial(model_kinds, target.client), _ADVICE)

    def _follow(self, batch: Batch) -> Batch:
        target, models = self._target, self._spool.models

        def look() -> tuple[Batch, str | None]:
            if self._trial:  # Its estimate needs looks that are frequent and evenly timed.
                pause_after(self._seconds)
                latest = target.client.batch(batch.id)
            else:
                latest = look_again(target.client, batch, self._seconds)
            return latest, None if latest.ended else target.obstacle(models, latest.waiting)

        self._last = batch
        last_answer = last_kept = time.monotonic()
        may_have_new_worker = True
        if self._trial:
            self._trial.observe(in_rows(batch), None)
        with ProgressDisplay() as display:
            while not batch.ended:
                counts = batch.request_counts
                batch, obstacle = outlast_outage(look, _ADVICE)
                now = time.monotonic()
                if self._trial:
                    self._trial.observe(in_rows(batch), obstacle)
                # One model's lines may run while another's wait.
                if not obstacle or batch.request_counts.completed > counts.completed:
                    self._seconds += now - last_answer
                last_answer = now
                if may_have_new_worker and not obstacle:
                    self._print_warnings()
                may_have_new_worker = bool(obstacle) or batch.status == "validating"
                display.show(in_rows(batch), obstacle)
                if now - last_kept >= _KEEP_SECONDS:
                    outlast_outage(partial(self._answers.take_new, target.client, batch), _ADVICE)
                    last_kept = time.monotonic()
        outlast_outage(partial(self._answers.take_new, target.client, batch), _ADVICE)
        return batch

    def _print_warnings(self) -> None:
        for worker in outlast_outage(self._target.client.workers, _ADVICE):
            if worker.status == "ready" and not self._spool.models.isdisjoint(worker.models):
                for warning in worker_warnings(worker):
                    if warning not in self._warned:
                        self._warned.add(warning)
                        say(f"Warning: {warning}.")
