"""Lists the files of a source through Spark's connectors."""

import os
import posixpath
import re
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession

from leaffold.errors import LeaffoldError
from leaffold.io import sources
from leaffold.spark.io.discovery import create_not_found_error, has_local_log, select_data_files
from leaffold.spark.io.formats.base import InputFormat, SourceFiles
from leaffold.spark.io.formats.registry import FORMATS, detect_format

_MAX_READ_TASKS = 1000
_HIVE_RELATIVE_PATH = re.compile(r"([^/]+=[^/]*/)*[^/]+")


def find_files(spark: SparkSession, source: str, format_name: str | None) -> tuple[InputFormat, SourceFiles]:
    """Return the format and the data files of a path, glob or URI. `format_name` is `read.format`."""
    is_uri = sources.is_uri(source)
    roots = [source.rstrip("/")] if is_uri else sources.find_local_matches(source)
    patterns = roots if is_uri else [sources.escape_glob(root) for root in roots]
    for input_format in FORMATS.values():
        if input_format.log_pattern and (format_name == input_format.name or _has_log(spark, roots[0], input_format)):
            # The data files include deleted and replaced rows, so only the log can select them.
            return input_format, SourceFiles(source, paths=[], base_directory=None, patterns=roots)
    all_paths = _list_files(spark, patterns)
    if all_paths is None:
        raise create_not_found_error(source)
    _validate_file_names(roots, all_paths)
    if not all_paths:
        raise LeaffoldError(f"{source} is empty: it holds no data.")
    input_format, paths = select_data_files(source, all_paths, format_name)
    prefix = _get_uri_path(roots[0]) + "/"
    is_one_directory = len(roots) == 1 and all(_get_uri_path(path).startswith(prefix) for path in paths)
    # Given a directory, Spark skips the subdirectories that are not named KEY=VALUE.
    has_hive_layout = is_one_directory and all(
        _HIVE_RELATIVE_PATH.fullmatch(_get_uri_path(path).removeprefix(prefix)) for path in paths
    )
    # A pattern per file costs Spark a listing job, so it is used only when the directory would select other files.
    if not has_hive_layout or paths != all_paths:
        patterns = [sources.escape_glob(path) for path in paths]
    return input_format, SourceFiles(source, paths, roots[0] if is_one_directory else None, patterns)


def count_read_tasks(split_count: int) -> int:
    """Return the number of tasks that read `split_count` files or row groups."""
    return min(max(split_count, 1), _MAX_READ_TASKS)


def _get_uri_path(uri: str) -> str:
    return re.sub(r"^[^/]+:(//[^/]*)?", "", uri)


def _list_files(spark: SparkSession, patterns: list[str]) -> list[str] | None:
    """Return the URI of every file that is not hidden, or None if nothing matches `patterns`."""
    try:
        uris = spark.read.format("binaryFile").option("recursiveFileLookup", True).load(patterns).inputFiles()
    except AnalysisException as error:
        if "PATH_NOT_FOUND" in str(error):
            return None
        raise
    return sorted({unquote(uri) for uri in uris})


def _has_log(spark: SparkSession, root: str, input_format: InputFormat) -> bool:
    if sources.is_uri(root):
        return bool(_list_files(spark, [f"{root}/{input_format.log_pattern}"]))
    return has_local_log(root, input_format)


def _validate_file_names(roots: list[str], listed_paths: list[str]) -> None:
    hidden_files = [root for root in roots if os.path.isfile(root) and sources.is_hidden(os.path.basename(root))]
    unreadable = [path for path in hidden_files if not listed_paths or detect_format(path)]
    unreadable += [path for path in listed_paths if path.startswith("file:") and ":" in posixpath.basename(path)]
    if unreadable:
        path = sources.strip_file_scheme(unreadable[0])
        raise LeaffoldError(f"Rename {path}: Spark cannot open a name with a colon, or a leading _ or dot.")
