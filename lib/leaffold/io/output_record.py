"""The record of the files that leaffold wrote in an output directory, which are the only ones that it may delete."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from leaffold.errors import LeaffoldError
from leaffold.io.storage import Location

# Spark and pandas skip names that start with an underscore, so this can be beside a table's files.
RECORD_FILE = "_leaffold.json"
MANIFEST = "manifest.json"


@dataclass
class OutputRecord:
    """The content of `RECORD_FILE`. The field names are its JSON keys.

    Attributes:
        kind: "fit", "model" or "table".
        finished: Whether the last stage has been committed.
        files: The relative paths of the files that leaffold wrote.
        sources: By top-level entry, the fingerprint of each stage that produced it.
    """

    kind: str
    finished: bool = False
    files: list[str] = field(default_factory=list)
    sources: dict[str, dict[str, str]] = field(default_factory=dict)

    @classmethod
    def read(cls, directory: Location) -> "OutputRecord | None":
        """Return the record of `directory`, if it has one. A saved model's manifest serves as its record."""
        file = directory / RECORD_FILE
        if not file.exists():
            model_files = list_model_files(directory)
            return cls("model", finished=True, files=model_files) if model_files else None
        content = file.read()
        try:
            record = cls(**json.loads(content))
            record.files = _drop_unsafe_paths(record.files)
        except (ValueError, TypeError, AttributeError):
            raise LeaffoldError(f"{file} is damaged. Choose another output directory.") from None
        return record

    def write(self, directory: Location) -> None:
        (directory / RECORD_FILE).write(json.dumps(asdict(self)).encode())

    def find_conflicting_entries(self, fingerprints: Mapping[str, str]) -> set[str]:
        """Return the entries that a stage in `fingerprints` produced under another fingerprint."""
        return {
            entry
            for entry, recorded in self.sources.items()
            if any(fingerprints.get(stage, fingerprint) != fingerprint for stage, fingerprint in recorded.items())
        }


def list_model_files(directory: Location) -> list[str]:
    """Return the files that the directory's manifest lists, with itself. Empty unless leaffold wrote the manifest."""
    file = directory / MANIFEST
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        if file.is_file() and "leaffold" in (manifest := json.loads(file.read())):
            return _drop_unsafe_paths([*manifest["files"], MANIFEST])
    return []


def _drop_unsafe_paths(paths: Iterable[str]) -> list[str]:
    """Drop the paths that could resolve to the directory itself, or to something outside it."""
    return [path for path in paths if {"", ".", ".."}.isdisjoint(path.split("/"))]
