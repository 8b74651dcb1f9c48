"""Collective calls between the workers of one stage."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController


@dataclass(frozen=True)
class Communicator:
    """Every worker must make every `allreduce_`, `broadcast` and `allgather` call, in the same order.

    With `size` above 1, XGBoost's collective must be connected; `spark.execution.barrier` does that.
    """

    size: int = 1
    rank: int = 0
    threads: int = 1
    # The address at which the other workers can reach this one.
    host: str = "127.0.0.1"

    def allreduce_sum(self, values: ArrayLike) -> np.ndarray:
        """Return the elementwise sum over all workers."""
        values = np.asarray(values)
        if self.size == 1 or values.size == 0:
            return values
        from xgboost import collective

        return collective.allreduce(values, collective.Op.SUM).reshape(values.shape)

    def allreduce_any(self, condition: bool | np.bool_) -> bool:
        """Return whether `condition` holds on any worker.

        Branch on this, not on a local float or clock: heterogeneous machines could disagree, and deadlock.
        """
        return bool(self.allreduce_sum([int(condition)])[0])

    def broadcast[Item](self, item: Item, rank: int = 0) -> Item:
        """Return the `item` of worker `rank`."""
        if self.size == 1:
            return item
        from xgboost import collective

        return collective.broadcast([item], rank)[0]

    def allgather[Item](self, item: Item) -> list[Item]:
        """Return every worker's item, in rank order. This takes a round per worker, so keep it out of loops."""
        return [self.broadcast(item, rank) for rank in range(self.size)]

    def map_in_threads[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Run independent jobs, in threads only if `size` is 1: the collective is not thread-safe."""
        if self.size > 1 or self.threads == 1:
            return [function(item) for item in items]
        with ThreadPoolExecutor(self.threads) as pool:
            return list(pool.map(function, items))


def create_thread_pool(thread_count: int, openmp_threads: int) -> ThreadPoolExecutor:
    """Return a pool in which each thread may start `openmp_threads` OpenMP threads.

    OpenMP's limit is per thread, and applies only to libraries that are already loaded.
    """
    # Listing the libraries in one thread while another imports can deadlock.
    openmp = ThreadpoolController().select(user_api="openmp")
    return ThreadPoolExecutor(thread_count, initializer=lambda: openmp.limit(limits=openmp_threads))
