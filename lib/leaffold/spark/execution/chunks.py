"""A serialized object as (position, bytes) rows that are small enough for a DataFrame."""

from collections.abc import Iterable, Iterator

from pyspark.sql import Row

CHUNK_BYTES = 2**22


def split_into_chunks(content: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each chunk's index and content."""
    for index, offset in enumerate(range(0, len(content), CHUNK_BYTES)):
        yield index, content[offset : offset + CHUNK_BYTES]


def join_chunks(rows: Iterable[Row]) -> bytes:
    """Concatenate the second field of `rows`, in the order of the first."""
    return b"".join(chunk for _, chunk in sorted(rows))
