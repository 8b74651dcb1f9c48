"""Reads and writes the model directory, which docs/model-format.md describes."""

import hashlib
import json

from leaffold import __version__
from leaffold.core import serialization
from leaffold.core.fitted_model import FittedModel
from leaffold.core.model_validation import validate_model
from leaffold.errors import LeaffoldError
from leaffold.io.output_directory import OutputDirectory
from leaffold.io.output_record import MANIFEST
from leaffold.io.storage import Location

FORMAT = 1


def save_model(model: FittedModel, directory: Location, overwrite: bool) -> None:
    """Write `model` through a locked, staged replacement of `directory`."""
    output_directory = OutputDirectory(directory, overwrite, kind="model")
    output_directory.validate()
    with output_directory.stage_replacement() as staging:
        write_model(model, staging)


def write_model(model: FittedModel, directory: Location) -> None:
    """Write the model's files directly, and their manifest last."""
    files = serialization.serialize(model)
    for name, content in files.items():
        (directory / name).write(content)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    manifest = {"format": FORMAT, "leaffold": __version__, "files": digests}
    (directory / MANIFEST).write(json.dumps(manifest, indent=1).encode())


def read_model(directory: Location) -> FittedModel:
    """Load a model, after verifying its format version, its checksums and its structure."""
    files = _read_verified_files(directory, _read_digests(directory))
    structure_file = directory / serialization.STRUCTURE_FILE
    try:
        model = serialization.deserialize(files)
        validate_model(model)
    except LeaffoldError as error:
        raise LeaffoldError(f"Cannot open the model at {directory}: {error}") from None
    except serialization.DESERIALIZATION_ERRORS as error:
        raise LeaffoldError(f"The model file {structure_file} is damaged: {error!r}.") from None
    if not isinstance(model, FittedModel):
        raise LeaffoldError(f"The model file {structure_file} does not describe a whole model.")
    return model


def _read_digests(directory: Location) -> dict[str, str]:
    """Return the manifest's SHA-256 digests, by file name."""
    if not (directory / MANIFEST).is_file():
        hint = f" Did you mean {directory / 'model'}?" if (directory / "model" / MANIFEST).is_file() else ""
        raise LeaffoldError(f"There is no whole leaffold model at {directory}: {MANIFEST} is missing.{hint}")
    content = (directory / MANIFEST).read()
    try:
        manifest = json.loads(content)
        version = int(manifest["format"])
        digests = dict(manifest["files"]) if version <= FORMAT else {}
    except (ValueError, KeyError, TypeError):
        raise LeaffoldError(f"{directory / MANIFEST} is damaged.") from None
    if version > FORMAT:
        raise LeaffoldError(
            f"{directory / MANIFEST} has model format {version}; this leaffold reads up to {FORMAT}. Upgrade leaffold."
        )
    return digests


def _read_verified_files(directory: Location, digests: dict[str, str]) -> dict[str, bytes]:
    files = {}
    for name, digest in digests.items():
        if ".." in name.split("/") or not (directory / name).is_file():
            raise LeaffoldError(f"The model file {directory / name} is missing.")
        files[name] = (directory / name).read()
        if hashlib.sha256(files[name]).hexdigest() != digest:
            raise LeaffoldError(f"The model file {directory / name} is damaged: its checksum does not match.")
    return files
