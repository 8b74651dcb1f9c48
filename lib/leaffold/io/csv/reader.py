"""One local CSV or TSV file, read without Spark, with the same rows and types as through Spark."""

import codecs
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from leaffold.config.reading import ReadConfig
from leaffold.core.data.frames import validate_case_insensitive_names
from leaffold.errors import LeaffoldError
from leaffold.io.csv.hints import ColumnHints
from leaffold.io.csv.parser import truncate_to_head
from leaffold.io.csv.schema import CsvLayout, CsvTypes

_CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class LocalCsv:
    """A `LocalTable` of one uncompressed file. The types depend on every cell, so the file is read twice."""

    path: str
    options: ReadConfig
    hints: ColumnHints
    matches_spark_types = True

    @property
    def size_bytes(self) -> int:
        return os.path.getsize(self.path)

    @property
    def schema(self) -> pa.Schema:
        return self._types.schema

    def read_batches(self) -> Iterator[pa.Table]:
        for cells in self._parse_cells():
            yield pa.table(self._types.convert(cells))

    @cached_property
    def _layout(self) -> CsvLayout:
        head = truncate_to_head(next(self._read_chunks(), b""))
        layout = CsvLayout.detect(self.path, [(self.path, head)], self.options)
        validate_case_insensitive_names(layout.names)
        return layout

    @cached_property
    def _types(self) -> CsvTypes:
        hints = self.hints.match_header(self._layout.names)
        candidates = self._layout.scan_types(self._parse_cells(), hints.raw_string_columns)
        return self._layout.choose_types(candidates, hints)

    def _parse_cells(self) -> Iterator[pa.RecordBatch]:
        return self._layout.parse_cells(self.path, self._read_chunks())

    def _read_chunks(self) -> Iterator[bytes]:
        """Yield the bytes as Spark does: without a UTF-8 byte-order mark in any encoding, and with a final newline."""
        try:
            with open(self.path, "rb") as file:
                if file.peek().startswith(codecs.BOM_UTF8):
                    file.seek(len(codecs.BOM_UTF8))
                while chunk := file.read(_CHUNK_BYTES):
                    lacks_final_newline = not file.peek(1) and not chunk.endswith(b"\n")
                    yield chunk + b"\n" if lacks_final_newline else chunk
        except OSError as error:
            raise LeaffoldError(f"Cannot read {self.path}: {error}") from error
