"""Reading a config from a file."""

import os
from collections.abc import Mapping
from typing import Any

from leaffold.config import Config, make_config
from leaffold.config.syntax import parse_json, parse_yaml
from leaffold.errors import LeaffoldError
from leaffold.io.storage import Location


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | None, overrides: Mapping[str, Any] | None = None
) -> Config:
    """Like `make_config`, but `source` may also be the path or URI of a YAML or JSON file."""
    if isinstance(source, Mapping):
        return make_config(source, overrides)
    return make_config(_read_settings(Location.parse(source)) if source else None, overrides)


def _read_settings(file: Location) -> Mapping[str, Any]:
    if not file.is_file():
        raise LeaffoldError(f"There is no config file at {file}.")
    parse = parse_json if file.path.lower().endswith(".json") else parse_yaml
    settings = parse(file.read(), str(file)) or {}
    if not isinstance(settings, Mapping):
        raise LeaffoldError(f"{file} must hold keys and values, such as 'label: clicked'.")
    return settings
