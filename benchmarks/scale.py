"""The reference fit at many times the rows, on skewed files, on one core, and spilling to disk. Linux only.

    python benchmarks/scale.py [TASK_DIR] [--times 10] [--repeats 1] [--cases base,large,...] [--rows N]

The task needs the columns that conf/reference.yaml names. Spark's one JVM, which is both driver and executor, gets the
same small heap at every size.
"""

import json
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from generated_task import FORUM_POSTS_ROW_COUNT
from harness import REFERENCE_CONFIG, REFERENCE_RECIPE, REPOSITORY, create_list_type, create_parser, open_task
from processes import LEAFFOLD, measure_command

_HEAP_OPTIONS = "--driver-memory", "1g"
_SPARK_SUBMIT = REPOSITORY / "spark-submit.sh", *_HEAP_OPTIONS
_FIT_COMMAND = LEAFFOLD, "fit"
_ONE_CORE_COMMAND = "taskset", "-c", "0", *_SPARK_SUBMIT, "--master", "local[1]", "jobs/fit.py"
_SPILL_COMMAND = *_SPARK_SUBMIT, "--conf", "spark.leaffold.memory=1g", "jobs/fit.py"
_EMPTY_FILE_COUNT = 6


class Case(NamedTuple):
    dataset: Literal["base", "large", "skewed"]
    command: tuple[str | Path, ...]


CASES = {
    "base": Case("base", _FIT_COMMAND),
    "large": Case("large", _FIT_COMMAND),
    "skewed": Case("skewed", _FIT_COMMAND),
    "one core": Case("base", _ONE_CORE_COMMAND),
    "large on one core": Case("large", _ONE_CORE_COMMAND),
    "spilled": Case("base", _SPILL_COMMAND),
}


def splice_texts(text: str, new_word: str, other_text: str) -> str:
    """Return the first half of `text`, `new_word`, and the second half of `other_text`. An empty text stays empty."""
    if not text:
        return text
    prefix_end = text.find(" ", len(text) // 2) + 1
    suffix_start = other_text.find(" ", len(other_text) // 2)
    return text[:prefix_end] + new_word + other_text[suffix_start:]


def perturb_table(table: pd.DataFrame, copy_index: int) -> pd.DataFrame:
    """Return a copy with new ids, where each text is spliced with an unseen word and a text of the same label."""
    random = np.random.default_rng(copy_index)
    table = table.assign(row_id=table["row_id"] + copy_index * 10**9)
    partner_indices = np.arange(len(table))
    for indices in table.groupby(REFERENCE_RECIPE["label"]).indices.values():
        partner_indices[indices] = random.permutation(indices)
    for name in REFERENCE_RECIPE["text"]:
        texts = table[name].fillna("").to_numpy()
        new_words = [f"{number:x}" for number in random.integers(2**24, size=len(table))]
        table[name] = list(map(splice_texts, texts, new_words, texts[partner_indices]))
    return table


def write_copies(table: pd.DataFrame, copy_count: int, directory: Path) -> None:
    directory.mkdir()
    for index in range(copy_count):
        perturb_table(table, index).to_parquet(directory / f"{index}.parquet", row_group_size=2**16)


def write_skewed_files(source: Path, directory: Path) -> None:
    """Write one row group with 95% of the rows, a small one, and empty files."""
    directory.mkdir()
    table = pq.read_table(source)
    split_index = table.num_rows * 19 // 20
    partitions = [table[:split_index], table[split_index:]] + [table[:0]] * _EMPTY_FILE_COUNT
    for index, partition in enumerate(partitions):
        pq.write_table(partition, directory / f"{index}.parquet", row_group_size=split_index)


def measure_fit(command: tuple[str | Path, ...], data_path: Path) -> dict[str, float]:
    submit_arguments = " ".join([*_HEAP_OPTIONS, "pyspark-shell"])
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = ["--data", data_path, "--conf", REFERENCE_CONFIG, "--out", output_directory]
        measurement = measure_command(*command, *arguments, PYSPARK_SUBMIT_ARGS=submit_arguments)
        stage_seconds = json.loads(Path(output_directory, "metrics.json").read_text())["seconds"]
    memory = measurement.peak_memory
    result = {"seconds": measurement.seconds, **stage_seconds}
    result |= {"peak GiB": memory.total, "not file-backed": memory.anonymous, "JVM": memory.jvm}
    # Under spark-submit, the root process is not the Python driver.
    if command == _FIT_COMMAND:
        result["driver"] = memory.driver
    return result


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("task", type=Path, nargs="?", metavar="TASK_DIR")
    parser.add_argument("--times", type=int, default=10, help="the number of copies in the large cases")
    parser.add_argument("--cases", type=create_list_type(CASES), default=list(CASES), help=",".join(CASES))
    parser.add_argument("--repeats", type=int, default=1, help="for all but the large cases")
    parser.add_argument("--rows", type=int, default=FORUM_POSTS_ROW_COUNT, help="training rows of the generated task")
    options = parser.parse_args()
    with open_task(options.task, options.rows) as task:
        table = pd.read_parquet(task.train_path)
    results = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_copies(table, 1, directory / "base")
        write_skewed_files(directory / "base", directory / "skewed")
        if any(CASES[name].dataset == "large" for name in options.cases):
            write_copies(table, options.times, directory / "large")
        for name in options.cases:
            case = CASES[name]
            repeat_count = 1 if case.dataset == "large" else options.repeats
            runs = [measure_fit(case.command, directory / case.dataset) for _ in range(repeat_count)]
            results[name] = pd.DataFrame(runs).median().to_dict()
            print(name, results[name], flush=True)
    print(pd.DataFrame(results).T.round(2).to_string(na_rep=""))


if __name__ == "__main__":
    main()
