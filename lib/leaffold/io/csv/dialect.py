"""Detects the dialect of a delimited file from its first lines."""

from collections import Counter, deque
from dataclasses import replace

from leaffold.config.reading import ReadConfig
from leaffold.io.csv.parser import HEAD_LINE_COUNT, Dialect, QuotingError, parse_rows

_SAMPLE_CHARACTERS = 2**16


def detect_dialect(head: list[str], options: ReadConfig) -> Dialect:
    """Return the dialect of a file that starts with the lines `head`. Values that `options` sets take precedence."""
    head = head[(options.header_row or 1) - 1 :]
    sniffed = _sniff_dialect(head, options.delimiter)
    dialect = Dialect(sniffed.delimiter, options.quoting or "standard", options.header_row)
    # A file that is valid standard CSV is read as such, even if its text has backslashes.
    if not options.quoting and not _has_valid_quoting(head, dialect):
        dialect = replace(dialect, quoting=sniffed.quoting)
    if options.delimiter or _splits_into_columns(head, dialect):
        return dialect
    return replace(dialect, delimiter=",")


def _sniff_dialect(head: list[str], delimiter: str | None) -> Dialect:
    import clevercsv

    # The sniffer rejects NUL, and treats every carriage return as the end of a row.
    sample = "".join(line.rstrip("\r\n") + "\n" for line in head)[:_SAMPLE_CHARACTERS]
    sample = sample.replace("\0", " ").replace("\r", " ")
    sniffed = clevercsv.Sniffer().sniff(sample, delimiters=list(delimiter or ",;\t|"))
    if sniffed is None:
        return Dialect(delimiter or ",")
    delimiter = delimiter or sniffed.delimiter or ","
    if delimiter == "\t" and sniffed.quotechar != '"':
        return Dialect(delimiter, "none")
    return Dialect(delimiter, "backslash" if sniffed.escapechar == "\\" else "standard")


def _has_valid_quoting(head: list[str], dialect: Dialect) -> bool:
    # `head` may end inside a quoted cell, which one more quote closes.
    for extra_lines in ([], ['"']):
        try:
            deque(parse_rows(head + extra_lines, dialect), maxlen=0)
            return True
        except QuotingError:
            continue
    return False


def _splits_into_columns(head: list[str], dialect: Dialect) -> bool:
    """Return False for a single text column in which only some values contain the delimiter."""
    row_counts = Counter(len(row) for _, row in parse_rows(head[:HEAD_LINE_COUNT], dialect, strict=False))
    unsplit_count = row_counts[1]
    if unsplit_count == 0:
        return True
    return any(width > 1 and row_count >= max(2, unsplit_count) for width, row_count in row_counts.items())
