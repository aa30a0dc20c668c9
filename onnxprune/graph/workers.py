"""Working on several samples at once.

Much of the work on a sample is single-threaded numpy, so whole samples share the cores better
than the threads of each operator do.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeVar

from threadpoolctl import threadpool_limits

from onnxprune.graph.runtime import Runtime
from onnxprune.limits import return_freed_memory
from onnxprune.prefetch import prefetched

T = TypeVar("T")

MOST_WORKERS = 8


class Workers:
    def __init__(self, runtime: Runtime, most: int = MOST_WORKERS) -> None:
        """`most` is the number of samples for which there is memory at one time."""
        threads = runtime.thread_count
        self.count = max(1, min(threads, most, MOST_WORKERS))
        self._threads_each = threads // self.count
        shared = threads - self.count + 1 if self._threads_each > 1 else 1
        self.runtime = dataclasses.replace(runtime, threads=shared, frugal=most < 1)
        """For sessions that all workers call. Each caller adds its own thread to the pool's."""

    def map(self, work: Callable[[int], T], indices: range) -> Iterator[T]:
        """Results in order, with few of them waiting at any time."""
        return_freed_memory()
        with threadpool_limits(self._threads_each):
            yield from prefetched(work, indices, self.count)
