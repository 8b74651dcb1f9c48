"""The input formats, by the config's `read.format`. To add one, subclass `InputFormat` and list it here."""

from pkgutil import resolve_name

from leaffold.errors import LeaffoldError, suggest_name
from leaffold.io.sources import get_format_suffix
from leaffold.spark.io.formats.base import InputFormat

_FORMAT_CLASSES = [
    "leaffold.spark.io.formats.parquet:ParquetFormat",
    "leaffold.spark.io.formats.orc:OrcFormat",
    "leaffold.spark.io.formats.json_lines:JsonLinesFormat",
    "leaffold.spark.io.formats.delimited:CsvFormat",
    "leaffold.spark.io.formats.delimited:TsvFormat",
    "leaffold.spark.io.formats.delimited:TextFormat",
    "leaffold.spark.io.formats.delta:DeltaFormat",
]
FORMATS: dict[str, InputFormat] = {cls.name: cls() for cls in map(resolve_name, _FORMAT_CLASSES)}
FORMAT_BY_SUFFIX = {suffix: input_format for input_format in FORMATS.values() for suffix in input_format.suffixes}
# The value of `read.format` for a source that is a name in Spark's catalog, and not files.
CATALOG_TABLE = "table"


def detect_format(path: str) -> InputFormat | None:
    """Return the format that the suffix of `path` indicates, ignoring a compression suffix."""
    return FORMAT_BY_SUFFIX.get(get_format_suffix(path) or "")


def validate_format_name(format_name: str | None) -> None:
    """Raise unless `format_name` is a valid value of `read.format`."""
    valid_names = [name for name, input_format in FORMATS.items() if not input_format.is_fallback] + [CATALOG_TABLE]
    if format_name is not None and format_name not in valid_names:
        raise LeaffoldError(
            f"read.format must be one of {', '.join(valid_names)}, not {format_name!r}."
            f"{suggest_name(format_name, valid_names)}"
        )
