"""Validation of a source, and the rules that select its data files and their format. This imports no pyspark."""

import os
import posixpath
import re
from collections import defaultdict

from leaffold.config.reading import ReadConfig
from leaffold.errors import LeaffoldError, suggest_name
from leaffold.io import sources
from leaffold.io.csv.hints import ColumnHints
from leaffold.spark.io.formats.base import InputFormat, SourceFiles
from leaffold.spark.io.formats.registry import FORMAT_BY_SUFFIX, FORMATS, detect_format, validate_format_name

_UNSUPPORTED_SUFFIXES = ("xls", "xlsx", "ods", "zip")
_AUXILIARY_SUFFIXES = (".txt", ".md", ".bak", ".crc")
_TABLE_NAME = re.compile(r"(\w+|`[^`]+`)(\.(\w+|`[^`]+`))*")
# Data warehouses export parts without a format suffix, such as 000000_0.
_PART_FILE_NAME = re.compile(r"[^.]*\d[^.]*(\.gz)?")


def validate_source(source: str, format_name: str | None = None) -> None:
    """Raise if `format_name` is unknown, or if `source` can only be a local path or glob and matches nothing."""
    validate_format_name(format_name)
    if not sources.is_uri(source) and not may_be_table(source) and not sources.find_local_matches(source):
        raise create_not_found_error(source)


def may_be_table(source: str) -> bool:
    """Return True if `source` has the syntax of a catalog table's name, and does not end in a file suffix."""
    file_suffixes = (*FORMAT_BY_SUFFIX, *sources.COMPRESSION_SUFFIXES, *_UNSUPPORTED_SUFFIXES)
    has_file_suffix = source.lower().endswith(tuple(f".{suffix}" for suffix in file_suffixes))
    return bool(_TABLE_NAME.fullmatch(source)) and not has_file_suffix


def create_not_found_error(source: str) -> LeaffoldError:
    directory, name = os.path.split(os.path.expanduser(source))
    try:
        sibling_names = os.listdir(directory or ".")
    except OSError:
        sibling_names = []
    kinds = "file, directory or table" if may_be_table(source) else "file or directory"
    return LeaffoldError(f"No {kinds} matches {source!r}.{suggest_name(name, sibling_names)}")


def has_local_log(root: str, input_format: InputFormat) -> bool:
    """Return True if the local path `root` has the transaction log directory of a table format."""
    pattern = input_format.log_pattern
    return pattern is not None and os.path.isdir(os.path.join(root, posixpath.dirname(pattern)))


def select_data_files(source: str, paths: list[str], format_name: str | None) -> tuple[InputFormat, list[str]]:
    """Return the format of `source`, and those of its `paths` that hold data, without documentation and backups."""
    paths_by_format = _group_by_format(paths)
    detected = [input_format for input_format in paths_by_format if input_format]
    candidates = [input_format for input_format in detected if not input_format.is_fallback] or detected
    input_format = FORMATS[format_name] if format_name else _get_only_format(source, paths, candidates)
    if input_format not in candidates:
        return input_format, paths
    part_paths = [path for path in paths_by_format[None] if _PART_FILE_NAME.fullmatch(posixpath.basename(path))]
    return input_format, sorted(paths_by_format[input_format] + part_paths)


def open_local_table(source: str, options: ReadConfig, hints: ColumnHints) -> sources.LocalTable | None:
    """Open `source` without Spark. Return None unless it is local files of one format that has a local reader."""
    roots = [] if sources.is_uri(source) else sources.find_local_matches(source)
    if any(has_local_log(root, input_format) for root in roots for input_format in FORMATS.values()):
        return None
    paths = sorted({path for root in roots for path in sources.list_visible_files(root)})
    configured_format = FORMATS.get(options.format or "")
    if len(roots) == 1 and paths == roots:
        input_format = configured_format if options.format else detect_format(paths[0])
    else:
        paths = [path for path in paths if not path.lower().endswith(_AUXILIARY_SUFFIXES)]
        # If a file may have another format, `select_data_files` decides whether to read, skip or reject it.
        formats = {detected or configured_format for detected in _group_by_format(paths)}
        input_format = formats.pop() if len(formats) == 1 else None
    if input_format is None or options.format not in (None, input_format.name):
        return None
    base_directory = roots[0] if len(roots) == 1 and os.path.isdir(roots[0]) else None
    files = SourceFiles(source, paths, base_directory, [sources.escape_glob(path) for path in paths])
    return input_format.open_local(files, options, hints)


def _group_by_format(paths: list[str]) -> defaultdict[InputFormat | None, list[str]]:
    paths_by_format = defaultdict(list)
    for path in paths:
        paths_by_format[detect_format(path)].append(path)
    return paths_by_format


def _get_only_format(source: str, paths: list[str], candidates: list[InputFormat]) -> InputFormat:
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        names = sorted(candidate.name for candidate in candidates)
        raise LeaffoldError(
            f"{source} holds files of several formats ({', '.join(names)}). "
            f"Name one file, or choose with --set read.format={names[-1]}."
        )
    *titles, last_title = (
        input_format.title
        for input_format in FORMATS.values()
        if input_format.suffixes and not input_format.is_fallback
    )
    raise LeaffoldError(
        f"The name of {sources.strip_file_scheme(paths[0])} does not indicate a format that leaffold reads. Save it as "
        f"{', '.join(titles)} or {last_title} or, if it is one of those, name the format, as in --set read.format=csv."
    )
