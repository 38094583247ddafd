"""Runs jobs in processes that may crash or hang."""

import multiprocessing
import time
from multiprocessing.connection import wait


def serve(connection, start, work):
    start()
    for job in iter(connection.recv, None):
        try:
            connection.send((work(job), None))
        except Exception as error:
            connection.send((None, f"{type(error).__name__}: {error}"))


class Worker:
    """A process with a list of jobs. An error ends it, as CUDA's errors stay with a process."""

    def __init__(self, start, work, patience):
        self.start, self.work, self.patience = start, work, patience
        self.process, self.jobs = None, []

    def take(self, jobs):
        self.jobs = jobs
        if not jobs:
            return
        if not self.process:
            self.connection, theirs = multiprocessing.Pipe()
            context = multiprocessing.get_context("spawn")
            self.process = context.Process(target=serve, args=(theirs, self.start, self.work))
            self.process.start()
        self.connection.send(jobs[0])
        self.due = time.monotonic() + self.patience

    def is_ready(self):
        return self.connection.poll() or time.monotonic() >= self.due

    def collect(self):
        """Gives the first job with its result and its error, and begins the next."""
        result, error = None, f"no answer came in {self.patience} s"
        try:
            if self.connection.poll():
                result, error = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            error = f"the worker died with the exit code {self.process.exitcode}"
        if error:
            self.kill()
        job, *rest = self.jobs
        self.take(rest)
        return job, result, error

    def dismiss(self):
        if self.process:
            self.connection.send(None)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.join()
            self.process = None


def in_workers(start, work, batches, count, patience):
    """Yields (job, result, error) for each job of each batch. A batch stays with one worker.

    Each process calls `start` first. A job that takes over `patience` seconds is an error.
    """
    workers = [Worker(start, work, patience) for _ in range(count)]
    try:
        while True:
            for worker in workers:
                if not worker.jobs:
                    worker.take(next(batches, []))
            busy = [worker for worker in workers if worker.jobs]
            if not busy:
                return
            first_due = min(worker.due for worker in busy)
            wait([worker.connection for worker in busy], max(first_due - time.monotonic(), 0))
            yield from (worker.collect() for worker in busy if worker.is_ready())
    finally:
        # Workers that are sound end by themselves, so that a sanitizer can sum up each.
        for worker in workers:
            worker.kill() if worker.jobs else worker.dismiss()
        for worker in workers:
            if worker.process:
                worker.process.join()
