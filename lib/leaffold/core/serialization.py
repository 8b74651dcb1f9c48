"""Serialization of fitted objects to plain files: JSON for the structure, .npy for arrays.

Deserialization runs no code from the files.
"""

import dataclasses
import io
import json
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from leaffold.errors import LeaffoldError

STRUCTURE_FILE = "model.json"
# What `deserialize` raises on malformed files. MemoryError comes from an array header that declares a huge shape.
DESERIALIZATION_ERRORS = (ValueError, LookupError, TypeError, AttributeError, EOFError, RecursionError, MemoryError)

_CLASSES: dict[str, type] = {}
_KINDS: dict[type, str] = {}
_STORED_NAMES: dict[type, dict[str, str]] = {}


def serializable[Class: type](kind: str, stored_names: Mapping[str, str] = {}) -> Callable[[Class], Class]:
    """Register a dataclass for `serialize` and `deserialize`.

    `kind` and the stored field names are the file format. A field is stored under its own name, or under its entry in
    `stored_names`, so a renamed field needs one. A new field needs a default.
    """

    def register(cls: Class) -> Class:
        _CLASSES[kind] = cls
        _KINDS[cls] = kind
        _STORED_NAMES[cls] = {field.name: stored_names.get(field.name, field.name) for field in dataclasses.fields(cls)}
        return cls

    return register


def get_kind(cls: type) -> str:
    """Return the kind that `cls` is saved as; empty if it is not marked `serializable`."""
    return _KINDS.get(cls, "")


def get_stored_names(kind: str) -> list[str]:
    """Return the field names of `kind` in the file format."""
    return list(_STORED_NAMES[_CLASSES[kind]].values())


@dataclasses.dataclass(frozen=True)
class EmbeddedFile:
    """Content in another library's format, saved as a separate file so that the library can open it."""

    name: str
    content: bytes = dataclasses.field(repr=False)


def serialize(fitted: Any) -> dict[str, bytes]:
    """Return the file contents by relative path."""
    files: dict[str, bytes] = {}
    array_paths: dict[int, str] = {}

    def encode_value(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if id(value) not in array_paths:
                array_paths[id(value)] = f"arrays/{len(array_paths)}.npy"
                buffer = io.BytesIO()
                np.save(buffer, value, allow_pickle=False)
                files[array_paths[id(value)]] = buffer.getvalue()
            return {"array": array_paths[id(value)]}
        if isinstance(value, EmbeddedFile):
            if files.setdefault(value.name, value.content) != value.content:
                raise ValueError(f"two different files are named {value.name}")
            return {"file": value.name}
        if dataclasses.is_dataclass(value):
            fields = {stored: encode_value(getattr(value, name)) for name, stored in _STORED_NAMES[type(value)].items()}
            return {"kind": _KINDS[type(value)], "fields": fields}
        if isinstance(value, dict):
            return {"items": {key: encode_value(item) for key, item in value.items()}}
        if isinstance(value, list | tuple):
            return [encode_value(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    files[STRUCTURE_FILE] = json.dumps(encode_value(fitted)).encode()
    return files


def deserialize(files: Mapping[str, bytes]) -> Any:
    """Invert `serialize`. Only classes marked `serializable` are instantiated."""
    arrays: dict[str, np.ndarray] = {}

    def read_file(name: str) -> bytes:
        if name not in files:
            raise LeaffoldError(f"{name} is not among its listed files.")
        return files[name]

    def decode_node(node: Any) -> Any:
        if isinstance(node, list):
            return [decode_node(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "array" in node:
            if node["array"] not in arrays:
                arrays[node["array"]] = np.load(io.BytesIO(read_file(node["array"])), allow_pickle=False)
            return arrays[node["array"]]
        if "file" in node:
            return EmbeddedFile(node["file"], read_file(node["file"]))
        if "items" in node:
            return {key: decode_node(item) for key, item in node["items"].items()}
        if node["kind"] not in _CLASSES:
            raise LeaffoldError(
                f"{STRUCTURE_FILE} holds a part of kind {node['kind']!r}, which needs a later leaffold."
            )
        cls = _CLASSES[node["kind"]]
        field_names = {stored: name for name, stored in _STORED_NAMES[cls].items()}
        if unknown_names := sorted(node["fields"].keys() - field_names.keys()):
            raise LeaffoldError(
                f"{STRUCTURE_FILE} gives {node['kind']!r} a field {unknown_names[0]!r}, which needs a later leaffold."
            )
        return cls(**{field_names[stored]: decode_node(item) for stored, item in node["fields"].items()})

    return decode_node(json.loads(read_file(STRUCTURE_FILE)))


def to_bytes(fitted: Any) -> bytes:
    """Return the files of `serialize` as one zip archive, for transfer between workers and driver."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in serialize(fitted).items():
            archive.writestr(zipfile.ZipInfo(name), content)  # No timestamp, so the bytes are deterministic.
    return buffer.getvalue()


def from_bytes(content: bytes) -> Any:
    """Invert `to_bytes`."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return deserialize({name: archive.read(name) for name in archive.namelist()})
