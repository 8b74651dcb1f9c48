"""The division of a worker's threads among XGBoost boosters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import threadpool_limits

from leaffold.core.data.shard import DataShard
from leaffold.core.runtime.communicator import create_thread_pool

# On fewer cells, threads gain little on an idle machine, and on a busy one they mostly wait for each other.
_CELLS_PER_THREAD = 500_000


def limit_tree_threads(shard: DataShard) -> threadpool_limits:
    """Return a context that sets OpenMP's thread limit, which XGBoost obeys and Spark starts at spark.task.cpus."""
    import xgboost  # noqa: F401  # A limit applies only to the libraries that are loaded.

    return threadpool_limits(_count_threads_per_booster(shard, booster_count=1), "openmp")


@contextmanager
def open_parallel_map(shard: DataShard, booster_count: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield a `map` over independent boosters, which is concurrent if there is only one worker.

    Concurrent boosters use that worker's cores better than the threads of one booster do.
    """
    communicator = shard.communicator
    concurrency = min(booster_count, communicator.threads) if communicator.size == 1 else 1
    if concurrency <= 1:
        yield map
        return
    import xgboost  # noqa: F401  # The pool's threads get a limit only for the libraries that are loaded.

    with create_thread_pool(concurrency, _count_threads_per_booster(shard, concurrency)) as pool:
        yield pool.map


def _count_threads_per_booster(shard: DataShard, booster_count: int) -> int:
    cell_count = len(shard) * shard.table.num_columns
    return min(shard.communicator.threads // booster_count, 1 + cell_count // _CELLS_PER_THREAD)
