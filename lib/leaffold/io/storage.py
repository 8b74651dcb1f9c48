"""Whole files at a path or URI: configs, models and reports. Tables go through Spark's own connectors."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from pyarrow import ArrowException, fs

from leaffold.errors import LeaffoldError

# Marks a file that is still being written.
PARTIAL_SUFFIX = ".partial"
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(?://([^/]*)|(?=/))")


@dataclass(frozen=True)
class Location:
    """A file or directory. `uri` is for Spark and for messages, and `path` is for the pyarrow `filesystem`."""

    uri: str
    filesystem: fs.FileSystem
    path: str

    @classmethod
    def parse(cls, location_text: str | os.PathLike[str]) -> "Location":
        if not (location_text := os.fspath(location_text)):
            raise LeaffoldError("A path is empty. For the current directory, write a dot.")
        store_uri, path = split_uri(location_text)
        with _translate_errors("open", location_text):
            filesystem, root_path = _open_filesystem(store_uri) if store_uri else (fs.LocalFileSystem(), "")
        # The scheme is kept, because Spark may resolve a path without one on HDFS or DBFS.
        uri = location_text.rstrip("/") if _SCHEME.match(location_text) else path
        return cls(uri, filesystem, root_path.rstrip("/") + path)

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.uri}/{name}", self.filesystem, f"{self.path}/{name}")

    def __str__(self) -> str:
        return self.uri

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def exists(self) -> bool:
        return self._get_file_type() != fs.FileType.NotFound

    def is_file(self) -> bool:
        return self._get_file_type() == fs.FileType.File

    def overlaps(self, source: str) -> bool:
        """Return True if the path, URI or glob `source` reads from this directory, or from an ancestor of it."""
        for component, pattern in zip(_split_components(self.uri), _split_components(source), strict=False):
            if pattern == "**":
                break
            if component != pattern and not fnmatchcase(component, re.sub(r"\{.*\}", "*", pattern)):
                return False
        return True

    def list_names(self) -> list[str]:
        """Return the names of the files and directories directly inside this directory."""
        return sorted(info.base_name for info in self._list_entries(recursive=False))

    def list_files(self) -> list[str]:
        """Return the relative paths of all files below this directory."""
        return sorted(
            posixpath.relpath(info.path, self.path) for info in self._list_entries(recursive=True) if info.is_file
        )

    def get_modification_times(self) -> dict[str, float]:
        """Return Unix seconds by name, for the files directly inside this directory."""
        return {info.base_name: info.mtime_ns / 1e9 for info in self._list_entries(recursive=False) if info.is_file}

    def is_symlink(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    def find_symlinks(self) -> Iterator[str]:
        """Yield the symbolic links at or below this path. None is followed."""
        if self.is_symlink():
            yield self.path
        elif self.is_local:
            for parent, directories, files in os.walk(self.path):
                yield from filter(os.path.islink, (f"{parent}/{name}" for name in [*directories, *files]))

    def read(self) -> bytes:
        with _translate_errors("read", self), self.filesystem.open_input_stream(self.path, compression=None) as stream:
            return stream.read()

    def write(self, content: bytes) -> None:
        """Write atomically. An object store shows a file only once it is complete, and a disk needs a rename."""
        path = self.path if self._is_object_store else self.path + PARTIAL_SUFFIX
        with _translate_errors("write", self):
            self._create_parent()
            if self.is_local and os.path.islink(path):  # Opening it would truncate the link's target.
                os.unlink(path)
            try:
                with self.filesystem.open_output_stream(path, compression=None) as stream:
                    stream.write(content)
            except OSError:
                if path != self.path:
                    with suppress(OSError):
                        self.filesystem.delete_file(path)
                raise
            if path != self.path:
                if not self.is_local:  # HDFS cannot rename onto an existing file.
                    self.delete()
                self.filesystem.move(path, self.path)

    def move_to(self, target: "Location") -> None:
        with _translate_errors("write", target):
            target._create_parent()
            if self._is_object_store:  # Not every object store supports renaming.
                self.filesystem.copy_file(self.path, target.path)
                self.filesystem.delete_file(self.path)
            else:
                self.filesystem.move(self.path, target.path)

    def delete(self) -> None:
        # Two jobs may delete the same expired lock file.
        with _translate_errors("delete", self), suppress(FileNotFoundError):
            if self.is_symlink():
                os.unlink(self.path)
            elif self.is_file():
                self.filesystem.delete_file(self.path)
            elif self.exists():
                self.filesystem.delete_dir(self.path)

    def delete_if_empty(self) -> None:
        if self.is_local:
            with suppress(OSError):  # Atomic, so a file that another job has just written survives.
                os.rmdir(self.path)
        elif not self.list_names():
            self.delete()

    @property
    def _is_object_store(self) -> bool:
        return self.filesystem.type_name not in ("local", "hdfs")

    def _get_file_type(self) -> fs.FileType:
        with _translate_errors("reach", self):
            return self.filesystem.get_file_info(self.path).type

    def _list_entries(self, recursive: bool) -> list[fs.FileInfo]:
        if self._get_file_type() != fs.FileType.Directory:
            return []
        with _translate_errors("list", self):
            return self.filesystem.get_file_info(fs.FileSelector(self.path, recursive=recursive))

    def _create_parent(self) -> None:
        if not self._is_object_store:
            self.filesystem.create_dir(posixpath.dirname(self.path))


def split_uri(location_text: str) -> tuple[str, str]:
    """Return the file system's URI for pyarrow, which is empty for the local one, and the path within it.

    As in Spark, the path is not percent-decoded, and it may contain spaces.
    """
    if not (match := _SCHEME.match(location_text)):
        return "", os.path.abspath(os.path.expanduser(location_text))
    scheme = match[1].lower()
    host = match[2] or ""
    path = location_text[match.end() :].rstrip("/")
    if scheme == "dbfs":  # Databricks mounts these on its machines.
        return "", path if path.startswith("/Volumes/") else f"/dbfs{path}"
    if scheme == "file":
        if host not in ("", "localhost"):
            raise LeaffoldError(
                f"{location_text} names a host. A local file needs three slashes: file:///{host}{path}."
            )
        return "", path or "/"
    if scheme in ("s3a", "s3n"):
        scheme = "s3"
    if scheme == "hdfs" and not host:
        host = "default"
    return f"{scheme}://{host}", path


def _open_filesystem(store_uri: str) -> tuple[fs.FileSystem, str]:
    if store_uri.startswith("s3:"):
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        if endpoint:
            region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
            return fs.S3FileSystem(endpoint_override=endpoint, region=region), store_uri.removeprefix("s3://")
    return _open_cached_filesystem(f"{store_uri}/")


# Cached, because it looks up a bucket's region, or starts a JVM for HDFS.
_open_cached_filesystem = cache(fs.FileSystem.from_uri)


@contextmanager
def _translate_errors(verb: str, location: "Location | str") -> Iterator[None]:
    try:
        yield
    except (OSError, ArrowException) as error:
        raise LeaffoldError(f"Cannot {verb} {location}: {' '.join(str(error).split())}") from error


def _split_components(location_text: str) -> list[str]:
    store_uri, path = split_uri(location_text)
    if not store_uri:
        path = os.path.realpath(path)
    return [store_uri, *filter(None, path.split("/"))]
