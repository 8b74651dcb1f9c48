"""Staged writes to an output directory: files are committed once complete, and replace only those leaffold wrote."""

import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.parse import unquote

from leaffold.errors import LeaffoldError, find_disk_full_message
from leaffold.io.locking import DirectoryLock, is_lock_file
from leaffold.io.output_record import MANIFEST, RECORD_FILE, OutputRecord, list_model_files
from leaffold.io.storage import PARTIAL_SUFFIX, Location

_WORK_DIRECTORY = "_leaffold_work"
# `commit` deletes these before other files and moves them last, so an interrupted write never looks complete.
_COMMIT_MARKERS = (MANIFEST, "_SUCCESS")
# The key in `sources` for the whole config. Only `_MODEL_OUTPUTS` depend on it.
MODEL_STAGE = "model"
_MODEL_OUTPUTS = ("model", "metrics.json", "report.html")
FIT_OUTPUTS = ("model", "features", "metrics.json", "report.html", "text_features", "tfidf")
# An object store takes a request per file, and a large table has thousands.
_FILE_THREAD_COUNT = 16


class OutputDirectory:
    """Write files to `staging`, and `commit` moves them to `root`. `work` holds checkpoints until the final commit.

    `names` are the top-level entries that a fit may write. Without them, the directory is one `kind`: table or model.
    """

    def __init__(self, root: Location, overwrite: bool, names: Collection[str] | None = None, kind: str = "table"):
        self.root = root
        self.overwrite = overwrite
        self.names = names
        self.kind = kind if names is None else "fit"
        self.work = root / _WORK_DIRECTORY
        self.staging = self.work / "new"
        self._created_root = False
        self._lock: DirectoryLock | None = None

    def validate(self, inputs: Iterable[str] = ()) -> None:
        """Raise, before anything is written, if writing here could destroy `inputs` or other data."""
        for source in inputs:
            # Spark lists a DataFrame's files percent-encoded.
            if self.root.overlaps(source) or self.root.overlaps(unquote(source)):
                raise LeaffoldError(f"The output {self.root} and the input {source} overlap. Choose another output.")
        if self.root.is_file():
            raise LeaffoldError(f"The output {self.root} is a file. Choose a directory.")
        record = OutputRecord.read(self.root)
        entries = {name for name in self.root.list_names() if not is_lock_file(name)}
        entries -= {RECORD_FILE, RECORD_FILE + PARTIAL_SUFFIX}
        if record:
            entries.discard(_WORK_DIRECTORY)
        if record and record.files and record.kind != self.kind:
            raise LeaffoldError(f"{self.root} holds an earlier {record.kind}, which a {self.kind} may not replace.")
        managed_entries = {_get_entry(file) for file in record.files} if record else set()
        can_resume = record and not record.finished and (self.names is not None or entries <= managed_entries)
        if entries and not can_resume and not self.overwrite:
            raise self._create_exists_error()
        for entry in sorted(entries - managed_entries):
            is_conflict = not managed_entries if self.names is None else entry in self.names
            if is_conflict or entry == _WORK_DIRECTORY:
                raise self._create_unmanaged_error(entry)
        self._validate_no_symlinks(self._list_managed_files())

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Exclude other jobs until the context exits. `validate` runs again, since one may have finished meanwhile."""
        with DirectoryLock(self.root) as self._lock:
            try:
                self.validate()
                yield
            except OSError as error:
                if message := find_disk_full_message(error):
                    raise LeaffoldError(f"Cannot write {self.root}: {message}.") from error
                raise
            except Exception:
                # The job that took the lock over deletes this job's temporary files, which causes other errors.
                self.check_lock()
                raise
            finally:
                self._lock = None

    def check_lock(self) -> None:
        """Raise if another job has taken the lock over. Call this before each write."""
        if self._lock:
            self._lock.check_held()

    def check_replaceable(self, sources: Mapping[str, str]) -> None:
        """Without `overwrite`, raise if an unfinished fit was started with other data or another config."""
        if self._read_record().find_conflicting_entries(sources) and not self.overwrite:
            raise self._create_exists_error()

    def begin(self) -> None:
        """Write the record, so that a rerun after a crash may resume in this directory."""
        self.check_lock()
        if not (self.root / RECORD_FILE).exists():
            self._created_root = not self.root.exists()
            self._write_record(self._read_record())

    def rollback(self) -> None:
        """Restore the directory to its state before `begin`."""
        # The error that caused the rollback is the one to report.
        with suppress(LeaffoldError):
            self.check_lock()
            self.work.delete()
            record = OutputRecord.read(self.root)
            if record and (not record.files or (self.kind == "model" and record.finished)):
                (self.root / RECORD_FILE).delete()
            if self._created_root:
                self.root.delete_if_empty()

    @contextmanager
    def stage_replacement(self) -> Iterator[Location]:
        """Yield an empty staging directory. Its files are committed on exit, or rolled back after an error."""
        with self.hold_lock():
            self.begin()
            self.staging.delete()
            try:
                yield self.staging
                self._validate_no_conflicts(self.staging.list_files(), self._list_managed_files())
            except BaseException:
                self.rollback()
                raise
            self.commit()

    def commit(
        self,
        finished: bool = True,
        sources: Mapping[str, str] | None = None,
        later_sources: Mapping[str, str] | None = None,
    ) -> None:
        """Move the staged files to `root`, and delete the entries that were made from other data or config.

        `sources` has the fingerprints of the stages that ran, and `later_sources` those of the remaining stages.
        """
        self.check_lock()
        sources = sources or {}
        staged_files = self.staging.list_files()
        staged_entries = {_get_entry(file) for file in staged_files}
        managed_files = self._list_managed_files()
        record = self._read_record()
        old_files = managed_files
        if self.names is not None:
            stale_entries = self._find_stale_entries(record, finished, {**sources, **(later_sources or {})})
            replaced_entries = staged_entries | stale_entries.intersection(self.names)
            old_files = {file for file in managed_files if _get_entry(file) in replaced_entries}
        self._validate_no_symlinks([*old_files, *staged_files])
        self._validate_no_conflicts(staged_files, managed_files)
        self._write_record(replace(record, kind=self.kind, files=sorted({*managed_files, *staged_files})))
        self._replace_files(old_files, staged_files)

        files = sorted({*(managed_files - old_files), *staged_files})
        sources_by_entry = {
            entry: _select_sources(entry, sources) if entry in staged_entries else record.sources.get(entry, {})
            for entry in map(_get_entry, files)
        }
        # Once its model is deleted, a fit is unfinished again, and `train` may continue it.
        is_finished = finished or (record.finished and "model" in sources_by_entry)
        self._write_record(OutputRecord(self.kind, is_finished, files, sources_by_entry if self.names else {}))
        (self.work if finished else self.staging).delete()
        if self.kind == "model":  # Its manifest serves as its record.
            (self.root / RECORD_FILE).delete()

    def _replace_files(self, old_files: Collection[str], staged_files: Collection[str]) -> None:
        old_markers = set(filter(_is_commit_marker, old_files))
        for files in (old_markers, set(old_files) - old_markers):
            _apply_in_parallel(self._delete_file, files)
        staged_markers = set(filter(_is_commit_marker, staged_files))
        for files in (set(staged_files) - staged_markers, staged_markers):
            self.check_lock()
            _apply_in_parallel(lambda file: (self.staging / file).move_to(self.root / file), files)
        for directory in sorted(_get_parents(old_files) - _get_parents(staged_files), reverse=True):
            (self.root / directory).delete_if_empty()

    def _find_stale_entries(self, record: OutputRecord, finished: bool, fingerprints: Mapping[str, str]) -> set[str]:
        if finished:
            return {entry for entry, stages in record.sources.items() if not stages.items() <= fingerprints.items()}
        if not self.overwrite:
            return set()
        of_unknown_origin = {entry for entry in _MODEL_OUTPUTS if not record.sources.get(entry)}
        return of_unknown_origin | record.find_conflicting_entries(fingerprints)

    def _validate_no_symlinks(self, files: Iterable[str]) -> None:
        """A delete or move through a linked directory would act outside `root`. A linked file is only unlinked."""
        directories = [self.root / name for name in sorted(_get_parents(files))]
        links = [directory.path for directory in directories if directory.is_symlink()]
        links += self.work.find_symlinks()
        if links:
            raise LeaffoldError(
                f"{links[0]} is a symbolic link, and leaffold does not write or delete through one. "
                "Remove the link, or choose another output."
            )

    def _validate_no_conflicts(self, staged_files: Collection[str], managed_files: set[str]) -> None:
        for file in staged_files:
            if (self.root / file).exists() and not (file in managed_files and (self.root / file).is_file()):
                raise self._create_unmanaged_error(file)

    def _list_managed_files(self) -> set[str]:
        """Return the files that leaffold wrote, including those of a model that was saved over the fit's model."""
        model_files = list_model_files(self.root / "model") if self.names and "model" in self.names else []
        return {*self._read_record().files, *(f"model/{file}" for file in model_files)}

    def _delete_file(self, file: str) -> None:
        if (self.root / file).is_file():
            (self.root / file).delete()

    def _read_record(self) -> OutputRecord:
        return OutputRecord.read(self.root) or OutputRecord(self.kind)

    def _write_record(self, record: OutputRecord) -> None:
        self.check_lock()
        record.write(self.root)

    def _create_exists_error(self) -> LeaffoldError:
        return LeaffoldError(
            f"{self.root} already exists. Choose another output directory, or pass --overwrite (overwrite=True)."
        )

    def _create_unmanaged_error(self, name: str) -> LeaffoldError:
        return LeaffoldError(
            f"{self.root / name} was not written by leaffold, so it is not replaced. Move it, or choose another output."
        )


def _select_sources(entry: str, sources: Mapping[str, str]) -> dict[str, str]:
    return {stage: value for stage, value in sources.items() if stage != MODEL_STAGE or entry in _MODEL_OUTPUTS}


def _apply_in_parallel(action: Callable[[str], None], files: Iterable[str]) -> None:
    with ThreadPoolExecutor(_FILE_THREAD_COUNT) as pool:
        list(pool.map(action, sorted(files)))


def _get_parents(files: Iterable[str]) -> set[str]:
    """Return every ancestor directory of the relative paths `files`."""
    return {file[:end] for file in files for end, character in enumerate(file) if character == "/"}


def _is_commit_marker(file: str) -> bool:
    return posixpath.basename(file) in _COMMIT_MARKERS


def _get_entry(file: str) -> str:
    """Return the top-level entry of a relative path."""
    return file.partition("/")[0]
