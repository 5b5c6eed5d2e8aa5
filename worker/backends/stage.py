"""A worker that is one stage of a pipeline. The last stage takes the jobs."""

import ipaddress
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from torch import Tensor

from coordinator.protocol.errors import ApiError, InferqError
from coordinator.protocol.stages import Pipeline, StageOffer
from coordinator.protocol.work import Assignment, Checkpoint, Lease
from worker.backends.interface import Event, Meet, PipelineBroken
from worker.backends.local import LocalBackend, describe_model
from worker.engine.startup import start_engine
from worker.model.errors import LoadError
from worker.model.loading import LoadedModel
from worker.model.runner import StepRunner
from worker.model.step import BLOCK_SIZE, Step
from worker.options import WorkerOptions
from worker.parallel.link import Listener, dial
from worker.parallel.ring import ROLL_CALL, Ring, RingBroken
from worker.parallel.wire import decode_step, encode_step

_LINK_SECONDS = 10.0
_WATCH_SECONDS = 1.0
_BLOCKS_IN_USE = b"blocks in use: "
"""Starts a frame that tells the other stages what only the last one knows."""


def listen(options: WorkerOptions) -> Listener:
    try:
        listener = Listener(options.link_host, options.link_port)
    except OSError as error:
        raise LoadError(f"cannot listen on --link-host {options.link_host}: {error}") from None
    if ipaddress.ip_address(listener.host).is_unspecified:
        raise LoadError("--link-host must be an address at which the other stages reach this one")
    return listener


class StageBackend:
    capabilities = LocalBackend.capabilities

    def __init__(
        self, loaded: LoadedModel, runner: StepRunner, listener: Listener, options: WorkerOptions
    ) -> None:
        assert options.stage
        assert loaded.span
        self._loaded, self._runner, self._options = loaded, runner, options
        self._listener = listener
        self._ring: Ring | None = None
        self._local: LocalBackend | None = None
        self._blocks_in_use = 0
        number, total = options.stage
        self._facts = describe_model(loaded, options) | {
            "path": "paged",
            "stage": f"{number}/{total}",
        }
        cuts = ",".join(map(str, loaded.span.cuts))
        self._offer = StageOffer(
            model=options.model,
            number=number,
            total=total,
            signature=f"{' + '.join(loaded.fingerprints)}, split at layers {cuts}",
            host=listener.host,
            port=listener.port,
            kv_blocks=runner.blocks,
        )

    def join(self, meet: Meet, wake: Callable[[], None]) -> str | None:
        meeting = meet(self._offer)
        if meeting.pipeline is None:
            return f"stage {', '.join(map(str, meeting.missing))} of {self._offer.total}"
        try:
            self._ring = ring = self._link(meeting.pipeline, wake)
            asking = self._offer.model_copy(update={"pipeline": meeting.pipeline.id})
            threading.Thread(target=_watch, args=[ring, meet, asking], daemon=True).start()
            self._call_roll(ring)
        except RingBroken as broken:
            self._leave(broken.orderly)
            return f"a working link. {broken}"
        if self._is_last:
            self._local = self._drive(ring, min(s.kv_blocks for s in meeting.pipeline.stages))
        return None

    @property
    def room(self) -> int | None:
        return self._local.room if self._local else None

    @property
    def idle(self) -> bool:
        has_news = self._ring is not None and self._ring.has_news
        return not has_news and (self._local is None or self._local.idle)

    def details(self) -> dict[str, Any]:
        blocks = self._runner.blocks
        pool = {"kv_tokens": blocks * BLOCK_SIZE, "kv_use": round(self._blocks_in_use / blocks, 3)}
        # Only the last stage counts tokens, so that workers' figures add up.
        own = self._local.details() if self._local else {"tokens_per_second": 0.0}
        return own | self._facts | pool

    def add(self, job: Assignment) -> None:
        if self._local is None:
            raise ApiError("Only the last stage of a pipeline takes jobs.")
        self._local.add(job)

    def abort(self, lease: Lease) -> None:
        if self._local:
            self._local.abort(lease)
            self._tell_use(self._local)

    def events(self) -> list[Event]:
        assert self._ring
        try:
            self._ring.check()
            if self._local:
                events = self._local.events()
                self._tell_use(self._local)
                return events
            self._pass_on(self._ring, self._ring.receive())
        except RingBroken as broken:
            checkpoints = self.checkpoints()
            self._leave(broken.orderly)
            raise PipelineBroken(str(broken), broken.orderly, checkpoints) from None
        return []

    def checkpoints(self) -> list[Checkpoint]:
        return self._local.checkpoints() if self._local else []

    def close(self, orderly: bool) -> None:
        self._leave(orderly)
        self._listener.close()
        self._runner.close()

    @property
    def _is_last(self) -> bool:
        return self._offer.number == self._offer.total

    def _pass_on(self, ring: Ring, frame: bytes) -> None:
        if not frame.startswith(_BLOCKS_IN_USE):
            step, hidden = decode_step(frame)
            ring.send(encode_step(step, self._runner.run(step, hidden)))
            return
        self._blocks_in_use = int(frame.removeprefix(_BLOCKS_IN_USE))
        if self._offer.number + 1 < self._offer.total:
            ring.send(frame)

    def _tell_use(self, local: LocalBackend) -> None:
        details = local.details()
        blocks = round(details["kv_use"] * details["kv_tokens"] / BLOCK_SIZE)
        if self._ring and blocks != self._blocks_in_use:
            self._blocks_in_use = blocks
            self._ring.send(b"%b%d" % (_BLOCKS_IN_USE, blocks))

    def _link(self, pipeline: Pipeline, wake: Callable[[], None]) -> Ring:
        def secret(listener: StageOffer) -> bytes:
            """Each link has its own, so that a stage accepts its neighbour alone."""
            return f"{pipeline.secret}/{listener.number}".encode()

        after = pipeline.stages[self._offer.number % self._offer.total]
        with ThreadPoolExecutor(2) as pool:
            dialled = pool.submit(dial, after.host, after.port, secret(after), _LINK_SECONDS)
            accepted = pool.submit(self._listener.accept, secret(self._offer), _LINK_SECONDS)
        for end in (dialled, accepted):
            if dialled.exception() or accepted.exception():
                with suppress(OSError):
                    end.result().close()
        if error := dialled.exception():
            where = f"{after.host} port {after.port}"
            raise RingBroken(f"Stage {after.number} at {where} (its --link-host): {error}")
        if accepted.exception():
            raise RingBroken(f"No stage reached this one at --link-host {self._listener.host}.")
        return Ring(accepted.result(), dialled.result(), wake)

    def _call_roll(self, ring: Ring) -> None:
        """No job is taken until a frame has gone the whole way round."""
        if self._is_last:
            ring.send(ROLL_CALL)
            ring.receive()
        else:
            ring.send(ring.receive())

    def _drive(self, ring: Ring, blocks: int) -> LocalBackend:
        engine = start_engine(
            _LastLayers(ring, self._runner, blocks),
            self._loaded.model.device,
            stages=self._offer.total,
            feed=lambda step: ring.send(encode_step(step)),
        )
        return LocalBackend(self._loaded, engine, self._options)

    def _leave(self, orderly: bool) -> None:
        if self._ring:
            self._ring.close(orderly)
        self._ring = self._local = None
        self._blocks_in_use = 0
        self._offer.round += 1


class _LastLayers:
    """Finishes each step when it comes back from the stages before."""

    recovers = False

    def __init__(self, ring: Ring, runner: StepRunner, blocks: int) -> None:
        self._ring = ring
        self._runner = runner
        self.blocks = blocks

    def run(self, step: Step, hidden: Tensor | None = None) -> Tensor:
        return self._runner.run(*decode_step(self._ring.receive()))

    def close(self) -> None:
        self._runner.close()


def _watch(ring: Ring, meet: Meet, asking: StageOffer) -> None:
    """A stage that is frozen keeps its links open. Only the coordinator sees its lease run out."""
    while not ring.ended.wait(_WATCH_SECONDS):
        with suppress(InferqError):
            # A goodbye may still be on its way round, and tells more.
            if meet(asking).pipeline is None and not ring.ended.wait(2 * _WATCH_SECONDS):
                ring.fail(RingBroken("A stage of the pipeline was lost: its lease ran out"))
