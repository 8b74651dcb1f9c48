"""Sending a fitted object to the workers."""

import hashlib
import tempfile
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyspark.sql import SparkSession

from leaffold.core import serialization
from leaffold.spark.cluster.platform import is_connect

if TYPE_CHECKING:
    import pyspark

# On a worker, by broadcast id. A Python worker outlives its task, so later tasks need not deserialize again.
_DESERIALIZED_CACHE: dict[str, Any] = {}
_MAX_CACHE_ENTRIES = 2
# A Spark Connect request is limited to 128 MiB, and the plan of `explain` contains the model twice.
_MAX_INLINE_BYTES = 60 * 2**20
# On the driver: (session id, file name) pairs. The server keeps a file until its session ends.
_UPLOADED_ARTIFACTS: set[tuple[str, str]] = set()


class Broadcast:
    """A serializable object that a task reads with `get`.

    Spark Connect has no broadcast variables. There the bytes are pickled with the task's function or, above
    `_MAX_INLINE_BYTES`, uploaded as a session artifact.
    """

    def __init__(self, spark: SparkSession, value: object):
        content = serialization.to_bytes(value)
        self._id = uuid.uuid4().hex
        self._payload: bytes | pyspark.Broadcast[bytes] | _SessionArtifact
        if not is_connect(spark):
            self._payload = spark.sparkContext.broadcast(content)
        elif len(content) > _MAX_INLINE_BYTES:
            self._payload = _SessionArtifact(spark, content)
        else:
            self._payload = content

    def get(self) -> Any:
        if self._id not in _DESERIALIZED_CACHE:
            if len(_DESERIALIZED_CACHE) >= _MAX_CACHE_ENTRIES:
                oldest_id = next(iter(_DESERIALIZED_CACHE))
                del _DESERIALIZED_CACHE[oldest_id]
            content = self._payload if isinstance(self._payload, bytes) else self._payload.value
            _DESERIALIZED_CACHE[self._id] = serialization.from_bytes(content)
        return _DESERIALIZED_CACHE[self._id]


class _SessionArtifact:
    """A file in a Spark Connect session. It is named by its hash, so equal content is uploaded once."""

    def __init__(self, session: Any, content: bytes):
        self.name = f"leaffold-{hashlib.sha256(content).hexdigest()}"
        key = (session.session_id, self.name)
        if key not in _UPLOADED_ARTIFACTS:
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, self.name)
                path.write_bytes(content)
                session.addArtifacts(str(path), file=True)
            _UPLOADED_ARTIFACTS.add(key)

    @property
    def value(self) -> bytes:
        from pyspark import SparkFiles

        return Path(SparkFiles.get(self.name)).read_bytes()
