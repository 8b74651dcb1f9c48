"""The `read` section: format options for input files."""

import codecs
from typing import Literal

from pydantic import field_validator

from leaffold.config.section import ConfigSection, Count


class ReadConfig(ConfigSection):
    """An unset option is detected from the file. The readers check `format` against their registry."""

    format: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    quoting: Literal["standard", "backslash", "none"] | None = None
    header_row: Count | None = None
    decimal: Literal["point", "comma"] | None = None
    day_first: bool | None = None

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError(f"Unknown encoding {name!r}. Common ones are utf-8, cp1252 and utf-16.") from None
        return codecs.lookup(name).name

    @field_validator("delimiter")
    @classmethod
    def _parse_delimiter(cls, value: str | None) -> str | None:
        delimiter_by_name = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|", "space": " "}
        delimiter = delimiter_by_name.get(value or "", value)
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError("A delimiter is one character, or one of comma, semicolon, tab, pipe and space.")
        return delimiter

    @field_validator("decimal", mode="before")
    @classmethod
    def _parse_decimal_mark(cls, value: object) -> object:
        if isinstance(value, str):
            return {".": "point", ",": "comma"}.get(value, value)
        return value
