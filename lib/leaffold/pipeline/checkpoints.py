"""Where a fit keeps each stage's results: on storage, so that a rerun can skip the stage, or only in the cluster."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from leaffold.core import serialization
from leaffold.errors import LeaffoldError, get_first_line
from leaffold.io.output_directory import OutputDirectory
from leaffold.io.sources import escape_glob
from leaffold.io.storage import Location
from leaffold.spark.execution.arrow_map import LazyTable, to_dataframe
from leaffold.spark.io.writer import get_spark_uri, validate_shared_storage, write_parquet

_MANIFEST_FILE = "stages.json"


class StageRecord(TypedDict):
    """A finished stage's entry in the manifest.

    `result` is the digest of its result. `kept` lists its files in the work directory, and `delivered` its outputs.
    """

    fingerprint: str
    result: str
    kept: list[str]
    delivered: list[str]


class CheckpointStore:
    """The store of a fit without an output directory: nothing outlives the fit, and outputs are not computed."""

    keeps_files = False

    def save_table(self, name: str, table: LazyTable) -> DataFrame:
        """Compute a table once, for later stages to read."""
        try:
            return to_dataframe(table).localCheckpoint()
        except PySparkException as error:
            if not re.search(r"NOT_IMPLEMENTED|NOT_SUPPORTED|UNSUPPORTED", get_first_line(error)):
                raise
            raise LeaffoldError(
                "This Spark cannot hold a table between stages, as with serverless compute or Spark Connect 3.5. "
                "Pass out= with a directory that the cluster can write to."
            ) from error

    def load_table(self, name: str) -> DataFrame:
        """Return a table of a stage whose result was loaded."""
        raise LookupError(name)

    def write_output(self, name: str, table: LazyTable) -> None:
        """Stage a table for the user."""

    def load_result(self, stage: str, fingerprint: str) -> Any | None:
        """Return the result of `stage`, if it has finished before with this `fingerprint`."""
        return None

    def save_result(self, stage: str, fingerprint: str, result: Any) -> None:
        """Record `stage` as finished, with the tables written since the previous call."""

    def commit(self, finished: bool, fingerprints: Mapping[str, str] | None = None) -> None:
        """Publish the staged outputs. `fingerprints` are those of the stages that `load_result` was not asked for."""


class DirectoryCheckpointStore(CheckpointStore):
    """Keeps each finished stage in the output directory's work directory, and a `StageRecord` of it in a manifest."""

    keeps_files = True

    def __init__(self, spark: SparkSession, output_directory: OutputDirectory):
        self._spark = spark
        self._directory = output_directory
        # The stages that this job has asked for so far.
        self._fingerprints: dict[str, str] = {}
        self._records: dict[str, StageRecord] = {}
        # The files of the running stage.
        self._work_files: list[str] = []
        self._output_files: list[str] = []

    def save_table(self, name: str, table: LazyTable) -> DataFrame:
        self._work_files += self._write_table(table, self._directory.work, name)
        return self._spark.read.schema(table.schema).parquet(self._get_pattern(name))

    def load_table(self, name: str) -> DataFrame:
        return self._spark.read.parquet(self._get_pattern(name))

    def write_output(self, name: str, table: LazyTable) -> None:
        self._output_files += self._write_table(table, self._directory.staging, name)

    def load_result(self, stage: str, fingerprint: str) -> Any | None:
        self._directory.check_lock()
        self._directory.check_replaceable({stage: fingerprint})
        if not self._fingerprints:
            self._open_directory()
        self._fingerprints[stage] = fingerprint
        record = self._records.get(stage)
        if record and record["fingerprint"] == fingerprint and (content := self._read_intact_result(stage)):
            return serialization.from_bytes(content)
        # The later stages were built on this one.
        self._retain_stages(self._fingerprints.keys() - {stage})
        return None

    def save_result(self, stage: str, fingerprint: str, result: Any) -> None:
        self._directory.check_lock()
        content = serialization.to_bytes(result)
        (self._directory.work / f"{stage}.zip").write(content)
        self._records[stage] = StageRecord(
            fingerprint=fingerprint,
            result=_compute_digest(content),
            kept=self._work_files,
            delivered=self._output_files,
        )
        self._work_files = []
        self._output_files = []
        self._write_manifest()

    def commit(self, finished: bool, fingerprints: Mapping[str, str] | None = None) -> None:
        directory = self._directory
        directory.check_lock()
        unused_outputs = self._get_output_names(self._records.keys() - self._fingerprints.keys())
        # Only listed names are deleted: the manifest could name a path outside the staging directory.
        for name in unused_outputs & set(directory.staging.list_names()):
            (directory.staging / name).delete()
        self._validate_staged_tables()
        if finished:
            directory.commit(finished, {**self._fingerprints, **(fingerprints or {})})
        else:
            directory.commit(finished, self._fingerprints, fingerprints)

    def _validate_staged_tables(self) -> None:
        """A job that lost the lock may have completed a Spark write that was already running."""
        staging = self._directory.staging
        stages = self._records.keys() & self._fingerprints.keys()
        expected = {file for stage in stages for file in self._records[stage]["delivered"]}
        for name in self._get_output_names(stages):
            staged = _list_table_files(staging, [name])
            if staged and staged != {file for file in expected if file.startswith(f"{name}/")}:
                raise LeaffoldError(f"Another process changed {staging / name}. Run this job again.")

    def _get_pattern(self, name: str) -> str:
        return escape_glob(get_spark_uri(self._spark, self._directory.work / name))

    def _open_directory(self) -> None:
        self._directory.begin()
        manifest = self._directory.work / _MANIFEST_FILE
        self._records = json.loads(manifest.read()) if manifest.exists() else {}
        self._delete_unrecorded_outputs()
        try:
            validate_shared_storage(self._spark, self._directory)
        except BaseException:
            self._roll_back_if_empty()
            raise

    def _write_table(self, table: LazyTable, parent: Location, name: str) -> list[str]:
        """Write `table` to `parent`/`name`, and return its files, relative to `parent`."""
        self._directory.check_lock()
        try:
            write_parquet(table, parent / name)
        except BaseException:
            self._roll_back_if_empty()
            raise
        return sorted(_list_table_files(parent, [name]))

    def _roll_back_if_empty(self) -> None:
        """After a failure, the work directory is kept only if it holds a finished stage."""
        if not self._records:
            self._directory.rollback()

    def _read_intact_result(self, stage: str) -> bytes | None:
        """Return None if a file is missing or changed. An output may be staged or published, but not partly each."""
        directory = self._directory
        record = self._records[stage]
        output_names = self._get_output_names([stage])
        expected = set(record["delivered"])
        if staged := _list_table_files(directory.staging, output_names):
            has_outputs = expected == staged
        else:
            has_outputs = expected <= _list_table_files(directory.root, output_names)
        if not has_outputs or not {*record["kept"], f"{stage}.zip"} <= set(directory.work.list_files()):
            return None
        content = (directory.work / f"{stage}.zip").read()
        return content if _compute_digest(content) == record["result"] else None

    def _retain_stages(self, stages: Iterable[str]) -> None:
        self._records = {stage: self._records[stage] for stage in stages if stage in self._records}
        self._write_manifest()
        self._delete_unrecorded_outputs()

    def _delete_unrecorded_outputs(self) -> None:
        staging = self._directory.staging
        for name in set(staging.list_names()) - self._get_output_names(self._records):
            (staging / name).delete()

    def _get_output_names(self, stages: Iterable[str]) -> set[str]:
        return {file.partition("/")[0] for stage in stages for file in self._records[stage]["delivered"]}

    def _write_manifest(self) -> None:
        (self._directory.work / _MANIFEST_FILE).write(json.dumps(self._records).encode())


def hash_files(paths: Iterable[str | None]) -> str:
    """Return the files' part of a fingerprint: the config holds only their paths, but results depend on content."""
    return "".join(_compute_digest(Location.parse(path).read()) for path in paths if path)


def _list_table_files(parent: Location, names: Iterable[str]) -> set[str]:
    return {f"{name}/{file}" for name in names for file in (parent / name).list_files()}


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
