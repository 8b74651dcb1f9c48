"""Large arrays in unnamed files, for a worker whose shard would not fit in memory.

The files are memory-mapped, so the system caches their pages while memory is free, and reads them back on demand.
Outside `spill_to`, every function here works in memory.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from leaffold.core.data import values
from leaffold.errors import LeaffoldError

_TAKE_BATCH_BYTES = 2**25
# A Python worker runs one task at a time, and all its threads should spill.
_spill_directory: str | None = None


@contextmanager
def spill_to(directory: str | None) -> Iterator[None]:
    """Within the block, back large arrays with files in `directory`. None keeps them in memory."""
    global _spill_directory
    _spill_directory = directory
    try:
        yield
    finally:
        _spill_directory = None


def allocate(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialized array, like `np.empty`."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if _spill_directory is None or not size:
        return np.empty(shape, dtype)
    with _create_temporary_file() as path:
        if hasattr(os, "posix_fallocate"):
            # Otherwise a full disk would end the process with a signal.
            with open(path, "wb") as file:
                os.posix_fallocate(file.fileno(), 0, size)
        return np.asarray(np.memmap(path, dtype, "r+", shape=shape))


def store_array(array: np.ndarray) -> np.ndarray:
    """Return a flat array with the same content, which the caller must not modify."""
    return array if _spill_directory is None else np.frombuffer(_write_and_map_arrays([array]), array.dtype)


def store_batches(batches: Iterable[pa.RecordBatch]) -> pa.Table | None:
    """Return `batches` as a table, or None if there is no batch."""
    if _spill_directory is None:
        received = list(batches)
        return pa.Table.from_batches(received) if received else None
    return _write_and_map_batches(batches)


def take_rows(table: pa.Table, indices: np.ndarray) -> pa.Table:
    """Return `table.take(indices)`."""
    if _spill_directory is None or not len(indices):
        return table.take(indices)
    return pa.table([_take_column(column, indices) for column in table.columns], table.column_names)


def _take_column(column: pa.ChunkedArray, indices: np.ndarray) -> values.Column:
    if not values.is_string(column.type):
        return _write_and_map_batches(pa.table({"": column.take(indices)}).to_batches())[0]  # type: ignore[index]
    # Arrow would first join the chunks in memory.
    strings = _concatenate_strings(column.chunks)
    index_batches = np.array_split(indices, strings.nbytes // _TAKE_BATCH_BYTES + 1)
    return _concatenate_strings(strings.take(piece) for piece in index_batches)


def _concatenate_strings(chunks: Iterable[pa.Array]) -> pa.Array:
    """Return the strings as one array, which the kernels read without a copy."""
    lengths = [np.zeros(1, np.int64)]
    validity_masks = [np.zeros(0, bool)]

    def iterate_bytes() -> Iterator[np.ndarray]:
        for chunk in chunks:
            data, offsets = values.get_utf8_buffers(values.to_contiguous_array(chunk))
            lengths.append(np.diff(offsets))
            validity_masks.append(chunk.is_valid().to_numpy(zero_copy_only=False))
            yield data[offsets[0] : offsets[-1]]

    data = _write_and_map_arrays(iterate_bytes())
    offsets = np.concatenate(lengths).cumsum()
    is_valid = pa.array(np.concatenate(validity_masks))
    return pa.LargeStringArray.from_buffers(len(is_valid), pa.py_buffer(offsets), data, is_valid.buffers()[1])


def _write_and_map_batches(batches: Iterable[pa.RecordBatch]) -> pa.Table | None:
    batches = iter(batches)
    if (first := next(batches, None)) is None:
        return None
    with _create_temporary_file() as path:
        with pa.ipc.new_stream(path, first.schema) as stream:
            stream.write_batch(first)
            for batch in batches:
                stream.write_batch(batch)
        with pa.memory_map(path) as file:
            return pa.ipc.open_stream(file).read_all()


def _write_and_map_arrays(arrays: Iterable[np.ndarray]) -> pa.Buffer:
    with _create_temporary_file() as path:
        with open(path, "wb") as file:
            for array in arrays:
                file.write(array.data)
        # Unlike NumPy's, Arrow's maps hold no file descriptor, of which a process has few.
        with pa.memory_map(path) as file:
            return file.read_buffer() if file.size() else pa.allocate_buffer(0)


@contextmanager
def _create_temporary_file() -> Iterator[str]:
    """Yield a path that is unlinked after the block. The content is freed when its last mapping closes."""
    try:
        with tempfile.NamedTemporaryFile(dir=_spill_directory, prefix="leaffold-") as file:
            yield file.name
    except OSError as error:
        raise LeaffoldError(
            f"A worker could not spill its rows to {_spill_directory}: {error}. Give spark.local.dir more space."
        ) from error
