"""Where tasks run: in this process, in processes that die with it, or on a Ray cluster."""

import pickle
import secrets
import select
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import cloudpickle

from feedline._checks import require
from feedline.dataset.map import take_over_globals
from feedline.errors import ConfigError, FeedlineError
from feedline.loader.workers import Process, Work, attempt, opening_message, pack, pickled, unwrapped

_LONGEST_WAIT = 1.0  # seconds, after which a progress bar gets to move its clock

_loaded: dict[str, Work] = {}  # in a worker of Ray's, so that it opens the data and the tokenizer once


class Pool:
    """Runs tasks in this process."""

    def __init__(self, work: Work) -> None:
        self._work = work

    def run(self, tasks: Iterable[Any]) -> Iterator[Any]:
        """Yields results as they come, and None now and then while waiting. A task is drawn only when it can start."""
        return map(self._work, tasks)

    def close(self) -> None:
        pass


class ProcessPool(Pool):
    def __init__(self, work: Work, count: int) -> None:
        super().__init__(work)
        self._count, self._opening = count, opening_message(work)
        self._running: list[Process] = []

    def run(self, tasks: Iterable[Any]) -> Iterator[Any]:
        idle, tasks = list(self._running), iter(tasks)
        busy: list[Process] = []
        while True:
            for task in islice(tasks, self._count - len(busy)):
                busy.append(idle.pop() if idle else self._started())
                busy[-1].send(pack(task))
            if not busy:
                return
            for process in (ready := _finished(busy)):
                busy.remove(process)
                idle.append(process)
                yield process.result("working on a part. Run the same again to resume, perhaps with fewer workers")
            if not ready:
                yield None

    def _started(self) -> Process:
        self._running.append(process := Process(self._work, forks=not self._opening))
        process.send(self._opening)
        return process

    def close(self) -> None:
        while self._running:
            self._running.pop().end()


def _finished(processes: list[Process]) -> list[Process]:
    """Waits briefly for any of the processes, and returns those that have a result or have died."""
    poll = select.poll()
    for process in processes:
        poll.register(process.connection, select.POLLIN)
    ready = dict(poll.poll(1000 * _LONGEST_WAIT))
    return [process for process in processes if process.connection.fileno() in ready or process.has_ended()]


class RayPool(Pool):
    """This pool joins a running cluster, and starts none. Ray runs a task again if its worker or node is lost."""

    def __init__(self, work: Work, count: int | None) -> None:
        require("ray", "ray", "Using a Ray cluster")
        import ray

        payload = pickled(work, cloudpickle.dumps, "on a Ray cluster")
        self._joined = not ray.is_initialized()
        if self._joined:
            try:
                ray.init(address="auto", logging_level="WARNING", log_to_driver=False)
            except ConnectionError as error:
                raise ConfigError(
                    "No Ray cluster was found. Start one with `ray start --head`, set RAY_ADDRESS, or call ray.init "
                    "first. One machine needs no Ray to use all its cores."
                ) from error
        self._count, self._remote = count, ray.remote(num_cpus=1)(_run_on_ray)
        self._shared = secrets.token_hex(8), [ray.put(payload)]  # Ray does not fetch a reference that is in a list
        self._running: list[Any] = []

    def run(self, tasks: Iterable[Any]) -> Iterator[Any]:
        import ray

        tasks = iter(tasks)
        try:
            while True:
                # More than can run, so that a cluster that scales has reason to.
                most = self._count or 2 * int(ray.cluster_resources().get("CPU", 1)) or 1
                for task in islice(tasks, max(most - len(self._running), 0)):
                    self._running.append(self._remote.remote(*self._shared, task))
                if not self._running:
                    return
                ready, self._running = ray.wait(self._running, timeout=_LONGEST_WAIT)
                yield unwrapped(ray.get(ready[0])) if ready else None
        except ray.exceptions.RayError as error:
            raise FeedlineError(f"Ray could not finish a part: {error}\nRun the same again to resume.") from error

    def close(self) -> None:
        import ray

        for task in self._running:
            ray.cancel(task, force=True)
        if self._joined:
            ray.shutdown()


def _run_on_ray(key: str, shared: list[Any], task: Any) -> Any:
    import ray

    if key not in _loaded:
        take_over_globals()
        _loaded.clear()
        _loaded[key] = pickle.loads(ray.get(shared[0]))
    return attempt(_loaded[key], task)
