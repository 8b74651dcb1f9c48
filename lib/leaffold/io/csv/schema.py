"""The columns of a delimited table: parses its files into string cells, and converts the cells to their types."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from leaffold.config.reading import ReadConfig
from leaffold.errors import LeaffoldError
from leaffold.io.csv import parser
from leaffold.io.csv.dialect import detect_dialect
from leaffold.io.csv.hints import HeaderHints
from leaffold.io.csv.type_inference import TypeCandidates, choose_formats, get_conventions
from leaffold.io.csv.value_formats import VALUE_FORMATS, convert_cells
from leaffold.io.sources import strip_file_scheme

_BATCH_CHARACTERS = 2**22
_CELL_OVERHEAD_CHARACTERS = 16


class CsvColumn(NamedTuple):
    """`format_name` is a key of `VALUE_FORMATS`, or None for a string column."""

    cell_index: int
    format_name: str | None

    @property
    def dtype(self) -> pa.DataType:
        return VALUE_FORMATS[self.format_name].dtype if self.format_name else pa.string()


@dataclass(frozen=True)
class CsvTypes:
    """The inferred columns by name, and the `conventions` that a model saves."""

    columns: dict[str, CsvColumn]
    conventions: dict[str, str]

    @property
    def schema(self) -> pa.Schema:
        return pa.schema((name, column.dtype) for name, column in self.columns.items())

    def convert(self, cells: pa.RecordBatch) -> pa.RecordBatch:
        arrays = [convert_cells(cells[column.cell_index], column.format_name) for column in self.columns.values()]
        return pa.record_batch(arrays, self.schema)


@dataclass(frozen=True)
class CsvLayout:
    """`header` has the columns that every file must have. `partition_columns` come from KEY=VALUE directories."""

    dialect: parser.Dialect
    options: ReadConfig
    header: list[str]
    partition_columns: list[str] = field(default_factory=list)

    @classmethod
    def detect(cls, source: str, heads: Iterable[tuple[str, bytes]], options: ReadConfig) -> "CsvLayout":
        """Return the layout of the first file that has a header. `heads` has each file's path and first lines."""
        for path, content in heads:
            with _add_path_to_errors(path):
                head = list(parser.decode_lines([content], options.encoding))
                if not any(map(str.strip, head[(options.header_row or 1) - 1 :])):
                    continue
                dialect = detect_dialect(head, options)
                header, _ = parser.parse_table(head, dialect)
                if header:
                    return cls(dialect, options, header)
        raise LeaffoldError(f"{source} is empty: it has no header and no rows.")

    @property
    def names(self) -> list[str]:
        return _name_columns(self.header) + self.partition_columns

    def parse_cells(self, path: str, chunks: Iterable[bytes]) -> Iterator[pa.RecordBatch]:
        """Yield one file's rows, with a string column for each of `names`. An empty cell is null."""
        with _add_path_to_errors(path):
            header, rows = parser.parse_table(parser.decode_lines(chunks, self.options.encoding), self.dialect)
            file_names = _name_columns(header)
            expected_names = _name_columns(self.header)
            if file_names and sorted(file_names) != sorted(expected_names):
                mismatched = sorted(set(file_names) ^ set(expected_names)) or file_names
                listing = ", ".join(map(repr, mismatched[:10]))
                raise LeaffoldError(f"its columns differ from the first file's in {listing}.")
            partition_values = [_parse_partition_value(path, name) for name in self.partition_columns]
            for batch in _batch_rows(rows):
                cells_by_name = dict(zip(file_names, zip(*batch, strict=True), strict=True))
                columns = [pa.array(cells_by_name[name], pa.string()) for name in expected_names]
                columns += [pa.repeat(value, len(batch)) for value in partition_values]
                yield pa.record_batch([pc.if_else(pc.equal(cells, ""), None, cells) for cells in columns], self.names)

    def scan_types(
        self, batches: Iterable[pa.RecordBatch], raw_string_columns: Collection[str]
    ) -> dict[str, TypeCandidates]:
        """Return, by column, the value formats that all cells in `batches` match."""
        candidates = {name: TypeCandidates.create(is_raw=name in raw_string_columns) for name in self.names}
        for batch in batches:
            for index, name in enumerate(candidates):
                candidates[name].update(batch[index], is_raw=name in raw_string_columns)
        return candidates

    def choose_types(self, candidates: dict[str, TypeCandidates], hints: HeaderHints) -> CsvTypes:
        """Choose each column's type. A column with neither a name nor a value is padding, and is dropped."""
        unnamed = [name for name, cell in zip(self.names, self.header, strict=False) if not cell]
        padding = {name for name in unnamed if not candidates[name].example}
        formats = choose_formats(
            candidates, self.options, self.dialect.delimiter, hints.used_columns, hints.conventions
        )
        columns = {name: CsvColumn(index, formats[name]) for index, name in enumerate(formats) if name not in padding}
        return CsvTypes(columns, get_conventions(candidates, formats, self.options))


@contextmanager
def _add_path_to_errors(path: str) -> Iterator[None]:
    try:
        yield
    except LeaffoldError as error:
        raise LeaffoldError(f"Cannot read {strip_file_scheme(path)}: {error}") from error


def _name_columns(header: list[str]) -> list[str]:
    # pandas gives the same names, so a model scores this file however it is loaded.
    return [cell or f"Unnamed: {index}" for index, cell in enumerate(header)]


def _parse_partition_value(path: str, name: str) -> str:
    """Return the value from the path itself, because Spark's partition discovery drops leading zeros."""
    values = {unquote(key): unquote(value) for key, value in re.findall(r"([^/=]+)=([^/]*)(?=/)", path)}
    return values.get(name, "").replace("__HIVE_DEFAULT_PARTITION__", "")


def _batch_rows(rows: Iterable[parser.Row]) -> Iterator[list[parser.Row]]:
    batch = []
    character_count = 0
    for row in rows:
        batch.append(row)
        character_count += sum(map(len, row)) + _CELL_OVERHEAD_CHARACTERS * len(row)
        if character_count >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            character_count = 0
    if batch:
        yield batch
