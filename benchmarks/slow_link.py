"""Time two one-thread stages on two hosts, with and without a delay between them. Needs root."""

import argparse
import os
import random
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.contenders.product import require_alive, time_batch
from benchmarks.machine import describe_machine
from benchmarks.namespaces import Host, lay_slow_cable
from benchmarks.workloads import MODEL, Body, mixed, write_batch
from coordinator.server import Coordinator, Settings
from inferq.client import Client
from inferq.logs import start_logging
from inferq.protocol.stages import describe_link
from inferq.protocol.worker_options import LINKS, Stage, WorkerOptions
from inferq.runs.local_worker import LocalWorker
from inferq.runs.waiting import POLL_SECONDS

ADDRESSES = ("192.0.2.1", "192.0.2.2")


def time_stages(bodies: list[Body], options: WorkerOptions, delay: float) -> tuple[float, str]:
    """Seconds, and the last stage's link. That stage reaches the coordinator over the cable too."""
    with ExitStack() as stack:
        hosts = {address: Host(stack) for address in ADDRESSES}
        lay_slow_cable(stack, hosts, delay)
        stack.enter_context(hosts[ADDRESSES[0]].entered())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = Settings(host=ADDRESSES[0], port=0, data_dir=folder, allow_no_keys=True)
        coordinator = stack.enter_context(Coordinator(settings))
        client = stack.enter_context(Client(coordinator.url))
        workers = []
        for number, (address, host) in enumerate(hosts.items(), 1):
            own = replace(options, stage=Stage(number, 2), link_host=address)
            with host.entered():
                workers.append(stack.enter_context(LocalWorker(own)))
            workers[-1].connect(coordinator.url)
        while [worker.status for worker in client.workers()] != ["ready"] * 2:
            require_alive(workers)
            time.sleep(POLL_SECONDS)
        seconds = time_batch(client, write_batch(folder, "load", bodies), bodies, workers).seconds
        first, last = sorted((w.details for w in client.workers()), key=lambda d: d["stage"])
        if {first["link"]["kind"], last["link"]["kind"]} != {options.link}:
            raise RuntimeError(f"The stages were not linked by {options.link}.")
        return seconds, f"{last['dtype']}, link {describe_link(last)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.slow_link", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="it must be downloaded already")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--link", default="iroh", choices=LINKS)
    parser.add_argument("--delay-ms", type=float, default=50, help="added each way")
    parser.add_argument("--lines", type=int, default=256)
    arguments = parser.parse_args()
    start_logging("warning")
    os.environ["HF_HUB_OFFLINE"] = "1"  # The hosts reach nothing but each other.
    rng, bodies = random.Random(0), []
    while len(bodies) < arguments.lines:
        bodies += [body | {"model": arguments.model} for body in mixed(rng)]
    options = WorkerOptions(
        model=arguments.model,
        dtype=arguments.dtype,
        link=arguments.link,
        threads=1,
        log_level="warning",
    )
    print(f"CPU: {describe_machine()}; {arguments.model}, {arguments.lines} requests")
    times = []
    for delay in (0, arguments.delay_ms):
        seconds, facts = time_stages(bodies[: arguments.lines], options, delay / 1000)
        print(f"{delay:g} ms each way: {seconds:.1f} s ({facts})", flush=True)
        times.append(seconds)
    print(f"throughput kept: {times[0] / times[1]:.0%}")


if __name__ == "__main__":
    main()
