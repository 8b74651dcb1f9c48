"""Parsing of config text, which preserves the source text of column names and categories."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import yaml

from leaffold.errors import LeaffoldError


class _SourceFloat(float):
    """A number that keeps its source text for use as a name: 2024.10 is not the column 2024.1."""

    source_text: str

    def __str__(self) -> str:
        return self.source_text


class _Loader(yaml.SafeLoader):
    """YAML 1.1 would read no as false, 01234 as the octal 668, 2024_01 as 202401, and 2024-01-31 as a date."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_typed = node.tag.endswith((":bool", ":int", ":timestamp")) and isinstance(node, yaml.ScalarNode)
        if is_typed and not re.fullmatch(r"(?i)true|false|[-+]?(0|[1-9]\d*)", node.value):
            return node.value  # A key of a numeric or boolean type still converts it.
        value = super().construct_object(node, deep)
        if isinstance(value, float):
            value = _SourceFloat(value)
            value.source_text = node.value
        return value

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _validate_unique_keys(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node


def discard_float_sources(container: object) -> None:
    """Replace, in place, each parsed float in nested dicts and lists with a plain `float`."""
    if not isinstance(container, dict | list):
        return
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(item, _SourceFloat):
            container[key] = float(item)
        else:
            discard_float_sources(item)


def parse_yaml(source: str | bytes, description: str) -> Any:
    try:
        return yaml.load(source, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise LeaffoldError(f"{description} is not valid YAML: {' '.join(str(error).split())}") from None


def parse_json(source: bytes, description: str) -> Any:
    """YAML would reject a file that is indented with tabs."""

    def build_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _validate_unique_keys(key for key, _ in pairs)
        return dict(pairs)

    try:
        return json.loads(source, object_pairs_hook=build_mapping)
    except ValueError as error:
        raise LeaffoldError(f"{description} is not valid JSON: {error}") from None


def parse_argument(value: str, description: str) -> Any:
    """Only a word, a number, or what starts with a bracket or a quote is YAML: `Unnamed: 0` and `|` are text."""
    is_yaml = re.fullmatch(r"""(?s)[\[{"'].*|[-+.]?\w[\w.+-]*""", value.strip()) or not value
    return parse_yaml(value, description) if is_yaml else value


def _validate_unique_keys(keys: Iterable[str]) -> None:
    """Parsers keep only the last, so a second `ignore` would let the first one's columns into the model."""
    for key, count in Counter(keys).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice.")
