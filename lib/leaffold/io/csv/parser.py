"""Decodes the bytes of a delimited file, and splits them into a header and rows."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from leaffold.errors import LeaffoldError

# This also bounds the memory that an unclosed quote can take.
MAX_CELL_CHARACTERS = 64_000_000
HEAD_LINE_COUNT = 200
_MAX_HEAD_BYTES = 2**20
_CR_PLACEHOLDER = "\ud800"  # No decoded text has a lone surrogate.
_BACKSLASH_ESCAPE = re.compile(r'\\(["\\])')

type Row = list[str]


class QuotingError(LeaffoldError):
    """A row has an unclosed or stray quote under the dialect in use."""


@dataclass(frozen=True)
class Dialect:
    """The fields are as in `ReadConfig`. If `header_row` is None, the header is detected in each file."""

    delimiter: str
    quoting: str = "standard"
    header_row: int | None = None


def truncate_to_head(content: bytes) -> bytes:
    """Return the complete lines within the first `_MAX_HEAD_BYTES`, from which the dialect is detected."""
    head = content[:_MAX_HEAD_BYTES]
    for line_ending in (b"\n", b"\r"):
        if line_ending in head:
            return head[: head.rindex(line_ending) + 1]
    return head


def decode_lines(chunks: Iterable[bytes], encoding: str) -> Iterator[str]:
    """Yield the lines with their endings, and without a byte-order mark."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line_count = 0
    partial_line = ""
    has_cr_endings = False
    for chunk in chunks:
        try:
            text = partial_line + decoder.decode(chunk)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line_count += error.object.count(b"\n", 0, error.start)
            raise _create_encoding_error(line_count + 1, encoding) from error
        if line_count == 0:
            if re.match(r"[^\0]{0,8}\0", text):  # UTF-16 or UTF-32, decoded with a narrower encoding.
                raise _create_encoding_error(1, encoding)
            text = text.removeprefix("\ufeff")
            has_cr_endings = bool(re.match(r"[^\r\n]*\r[^\n]", text))
        lines = io.StringIO(text, newline="" if has_cr_endings else "\n").readlines()
        partial_line = lines.pop() if lines and not lines[-1].endswith("\n") else ""
        line_count += len(lines)
        yield from lines
    if partial_line:
        yield partial_line


def _create_encoding_error(line_number: int, encoding: str) -> LeaffoldError:
    return LeaffoldError(
        f"line {line_number} is not {encoding.upper()} text. Name the file's encoding, "
        "as in --set read.encoding=cp1252 or --set read.encoding=utf-16."
    )


def parse_rows(
    lines: Iterable[str],
    dialect: Dialect,
    first_line_number: int = 1,
    *,
    strict: bool = True,
    skip_initial_space: bool = False,
) -> Iterator[tuple[int, Row]]:
    """Yield each row that is not blank, with the number of the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    if dialect.quoting == "backslash":
        lines = (_BACKSLASH_ESCAPE.sub(lambda match: '""' if match[1] == '"' else "\\", line) for line in lines)
    has_placeholder = False

    def mask_carriage_returns(line: str) -> str:
        """pandas leaves a carriage return in a text unquoted, and the csv module would end the row at it."""
        nonlocal has_placeholder
        if "\r" not in line or "\r" not in (content := line.rstrip("\r\n")):
            return line
        has_placeholder = True
        return content.replace("\r", _CR_PLACEHOLDER) + line[len(content) :]

    reader = csv.reader(
        map(mask_carriage_returns, lines),
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_NONE if dialect.quoting == "none" else csv.QUOTE_MINIMAL,
        strict=strict,
        skipinitialspace=skip_initial_space,
    )
    line_number = first_line_number
    try:
        for row in reader:
            if has_placeholder:
                row = [cell.replace(_CR_PLACEHOLDER, "\r") for cell in row]
                has_placeholder = False
            # A one-column file writes a missing value as "".
            if any(map(str.strip, row)) or row == [""]:
                yield line_number, row
            line_number = first_line_number + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise LeaffoldError(
                f"the row at line {line_number} has an unclosed quote, "
                f"or a cell of over {MAX_CELL_CHARACTERS:,} characters."
            ) from error
        raise QuotingError(
            f"the row at line {line_number} has an unclosed or stray quote. Fix it, or --set read.quoting=backslash "
            'if the file writes \\" for a quote, or --set read.quoting=none if its quotes are plain text.'
        ) from error


def parse_table(lines: Iterable[str], dialect: Dialect) -> tuple[Row, Iterator[Row]]:
    """Return the header, and rows of the same length. Both are empty for an empty file."""
    lines = iter(lines)
    skipped_count = (dialect.header_row or 1) - 1
    head = list(islice(lines, skipped_count, skipped_count + HEAD_LINE_COUNT))
    sample = list(parse_rows(head, dialect, skipped_count + 1, strict=False))
    if not sample:
        head += islice(filter(str.strip, lines), 1)
        if len(head) > HEAD_LINE_COUNT:
            raise LeaffoldError(
                f"the first {HEAD_LINE_COUNT} lines are blank. Name the header's line with read.header_row."
            )
        return [], iter(())
    header_index = 0 if dialect.header_row else _find_header_index([row for _, row in sample])
    header_line_number, header_cells = sample[header_index]
    has_initial_spaces = len(header_cells) > 1 and all(cell.startswith(" ") for cell in header_cells[1:])
    table_lines = chain(head[header_line_number - skipped_count - 1 :], lines)
    rows = parse_rows(table_lines, dialect, header_line_number, skip_initial_space=has_initial_spaces)
    _, header = next(rows)
    sample_rows = [row for _, row in sample[header_index + 1 :]]
    complete_rows = sample_rows[:-1] or sample_rows  # The sample may end inside its last row.
    has_trailing_delimiter = bool(complete_rows) and all(row[len(header) :] == [""] for row in complete_rows)
    return [cell.strip() for cell in header], _conform_rows(rows, header, dialect, has_trailing_delimiter)


def _find_header_index(rows: list[Row]) -> int:
    """Return the index of the first row that is not a title.

    A title fills at most half of the table's columns, never the last one, and not all the columns that most rows fill.
    """
    row_counts = Counter(map(len, rows))
    width = max(row_counts, key=lambda length: (row_counts[length], length))
    filled_by_row = [{index for index, cell in enumerate(row[:width]) if cell.strip()} for row in rows]
    used_columns = set().union(*filled_by_row)
    last_column = max(used_columns, default=0)
    for row_index, filled in enumerate(filled_by_row):
        # A few rows may have values in columns that have no header.
        remaining = filled_by_row[row_index:]
        covers_most_rows = len(filled) > 1 and 2 * sum(other <= filled for other in remaining) > len(remaining) + 1
        if 2 * len(filled) > len(used_columns) or last_column in filled or covers_most_rows:
            return row_index
    return 0


def _conform_rows(
    rows: Iterator[tuple[int, Row]], header: Row, dialect: Dialect, has_trailing_delimiter: bool
) -> Iterator[Row]:
    """Yield rows of the header's length, and raise for one that cannot be trimmed or padded to it."""
    width = len(header)
    for line_number, row in rows:
        if len(row) == width:
            if row != header or width == 1:  # Concatenated files repeat their header.
                yield row
        elif has_trailing_delimiter and row[width:] == [""]:
            yield row[:width]
        elif len(row) < width and not any(header[len(row) :]):
            yield row + [""] * (width - len(row))
        elif row != [""]:
            raise LeaffoldError(
                f"the row at line {line_number} has {len(row)} cells where the header has {width}, split at "
                f"{dialect.delimiter!r}. Fix the row, or set read.delimiter, read.quoting or read.header_row."
            )
