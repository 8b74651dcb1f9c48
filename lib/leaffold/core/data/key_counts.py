"""Statistics of uint64 keys over all workers, in bounded memory."""

from dataclasses import dataclass

import numpy as np

from leaffold.core.data import hashing
from leaffold.core.runtime.communicator import Communicator

# Counts are exact below this many distinct keys, and above it have a standard error of 0.4%.
_SKETCH_SIZE = 2**16


@dataclass(frozen=True)
class KeyStatistics:
    """`singleton_count` is the number of keys that occur in exactly one row."""

    row_count: int
    distinct_count: float
    singleton_count: float

    @property
    def repeated_fraction(self) -> float:
        """The fraction of rows whose key occurs in another row too."""
        return max(0.0, 1 - self.singleton_count / self.row_count) if self.row_count else 0.0


def allreduce_key_statistics(keys: np.ndarray, communicator: Communicator) -> KeyStatistics:
    """Estimate from the lowest hashes (a KMV sketch), so that the result does not depend on the partitioning."""
    hashes, counts = np.unique(hashing.mix_keys(keys, 0), return_counts=True)
    sketches = communicator.allgather((hashes[:_SKETCH_SIZE], counts[:_SKETCH_SIZE], len(keys)))
    all_hashes, all_counts, row_counts = zip(*sketches, strict=True)
    hashes, indices = np.unique(np.concatenate(all_hashes), return_inverse=True)
    counts = np.bincount(indices, np.concatenate(all_counts)).astype(np.int64)[:_SKETCH_SIZE]
    scale = 2.0**64 / float(hashes[_SKETCH_SIZE - 1]) if len(counts) == _SKETCH_SIZE else 1.0
    return KeyStatistics(sum(row_counts), len(counts) * scale, int((counts == 1).sum()) * scale)


def allreduce_frequent_keys(
    keys: np.ndarray, max_count: int, communicator: Communicator
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `max_count` of the most frequent keys in ascending order, and the row count of each."""
    local_keys, local_counts = np.unique(keys, return_counts=True)
    ranked_keys = local_keys[np.argsort(-local_counts, kind="stable")]
    candidates = np.empty(0, np.uint64)
    # Each worker adds only keys that the others have not sent, so the exchange does not grow with their number.
    for rank in range(communicator.size):
        budget = max(max_count - len(candidates), max_count // communicator.size, 1)
        new_keys = ranked_keys[:0]
        if rank == communicator.rank:
            new_keys = ranked_keys[find_keys(candidates, ranked_keys) < 0][:budget]
        candidates = np.union1d(candidates, communicator.broadcast(new_keys, rank))
    indices = find_keys(local_keys, candidates)
    counts = communicator.allreduce_sum(np.append(local_counts, 0)[indices])
    top_indices = np.sort(np.argsort(-counts, kind="stable")[:max_count])
    return candidates[top_indices], counts[top_indices]


def find_keys(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index of each of `keys` in `sorted_keys`, or -1. This is not a collective call."""
    if not len(sorted_keys):
        return np.full(len(keys), -1)
    indices = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == keys, indices, -1)
