"""Share replications among workers, and get their results back in order."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from tqdm import tqdm

from saib.base import checks
from saib.base.errors import SaibError
from saib.studies import runs

T = TypeVar("T")

_BATCH_WORK = 4_000_000  # coordinate updates: some tens of milliseconds
_AHEAD = 64  # batches in flight, at least


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def replicate(
    task: Callable[[range], T],
    reps: int,
    work: int,
    workers: int | None,
    executor: Executor | None,
    progress: bool,
) -> Iterator[T]:
    """`task` on consecutive batches of replications, each of which costs `work`.

    The batches do not depend on the workers, so neither does a sum over their results. Only a
    bounded number are in flight, so memory does not grow with `reps`.
    """
    workers = cores() if workers in (None, -1) else checks.count(workers, "workers")
    if executor is not None and not isinstance(executor, Executor):
        raise SaibError(
            "executor must be a concurrent.futures.Executor. For Dask, pass client.get_executor()."
        )
    size = min(max(_BATCH_WORK // work, 1), 100)
    pending: deque[tuple[Future[T], int]] = deque()
    with ExitStack() as stack:
        if executor is None:
            stop = threading.Event()
            pool = ThreadPoolExecutor(workers, "saib", setattr, (runs.worker, "stop", stop))
            executor = stack.enter_context(pool)
            stack.callback(stop.set)
        stack.callback(lambda: [future.cancel() for future, _ in pending])
        # Leaving `disable` unset lets TQDM_DISABLE=1 silence the bar.
        quiet = {} if progress else {"disable": True}
        bar = stack.enter_context(tqdm(total=reps, unit="run", delay=1, leave=False, **quiet))

        def oldest() -> T:
            future, count = pending.popleft()
            result = future.result()
            bar.update(count)
            return result

        for first in range(0, reps, size):
            batch = range(first, min(first + size, reps))
            pending.append((executor.submit(task, batch), len(batch)))
            if len(pending) >= max(_AHEAD, 4 * workers):
                yield oldest()
        while pending:
            yield oldest()
