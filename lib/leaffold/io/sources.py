"""Paths, globs and URIs of input tables, and the `LocalTable` interface of readers that need no Spark."""

import glob
import os
import re
from collections.abc import Iterator
from typing import Protocol

import pyarrow as pa

COMPRESSION_SUFFIXES = ("gz", "gzip", "bz2")
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


class LocalTable(Protocol):
    """A table on this machine, read in bounded batches with the rows and columns that Spark would read."""

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def size_bytes(self) -> int: ...

    @property
    def matches_spark_types(self) -> bool:
        """False if Spark would give some column a more specific type than `schema` has."""

    def read_batches(self) -> Iterator[pa.Table]: ...


def is_uri(source: str) -> bool:
    return bool(_URI.match(source))


def is_hidden(name: str) -> bool:
    """Return True for a file name that Spark skips when it lists a directory."""
    return name.startswith(("_", "."))


def find_local_matches(source: str) -> list[str]:
    """Return the absolute paths that match a path or glob. An existing path is never treated as a glob."""
    path = os.path.expanduser(source)
    matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    return [os.path.abspath(match) for match in matches]


def list_visible_files(root: str) -> Iterator[str]:
    """Yield `root` if it is a file, or else the files below it that Spark would list."""
    if not os.path.isdir(root):
        yield root
    for parent, directories, names in os.walk(root, followlinks=True):
        directories[:] = [name for name in directories if "=" in name or not is_hidden(name)]
        yield from (os.path.join(parent, name) for name in names if not is_hidden(name))


def get_format_suffix(path: str) -> str | None:
    """Return the last suffix that is not a compression suffix, in lower case and without its dot."""
    suffixes = os.path.basename(path).lower().split(".")[1:]
    return next((suffix for suffix in reversed(suffixes) if suffix not in COMPRESSION_SUFFIXES), None)


def escape_glob(path: str) -> str:
    """Return the Spark glob pattern that matches only `path`."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", path)


def strip_file_scheme(uri: str) -> str:
    return re.sub(r"^file:/+", "/", uri)
