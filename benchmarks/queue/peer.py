"""RQ on jobs that do nothing, set up as favourably as its options allow."""

import multiprocessing
import time

from redis import Redis
from rq import Queue, SimpleWorker
from rq.job import Job
from rq.serializers import JSONSerializer


def nothing() -> None:
    pass


def time_rq(redis_url: str, jobs: int, workers: int) -> float:
    """Jobs a second, from the first one's start to the last one's end by RQ's own records."""
    queue = _queue(redis_url)
    queued = queue.enqueue_many([Queue.prepare_data(nothing) for _ in range(jobs)])
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=_work, args=(redis_url,)) for _ in range(workers)]
    for process in processes:
        process.start()
    # Not waited for: a worker that has run out of jobs may take a minute to leave.
    while queue.finished_job_registry.count < jobs and any(p.is_alive() for p in processes):
        time.sleep(0.2)
    for process in processes:
        process.kill()
        process.join()

    if (finished := queue.finished_job_registry.count) != jobs:
        raise RuntimeError(f"RQ finished {finished} of {jobs} jobs.")
    done = Job.fetch_many([job.id for job in queued], queue.connection, JSONSerializer)
    elapsed = max(job.ended_at for job in done) - min(job.started_at for job in done)
    return jobs / elapsed.total_seconds()


def _queue(redis_url: str) -> Queue:
    return Queue(connection=Redis.from_url(redis_url), serializer=JSONSerializer)


def _work(redis_url: str) -> None:
    """Unlike RQ's default worker, `SimpleWorker` does not fork for each job."""
    queue = _queue(redis_url)
    worker = SimpleWorker([queue], connection=queue.connection, serializer=JSONSerializer)
    worker.work(burst=True, logging_level="WARNING")
