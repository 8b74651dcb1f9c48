"""leaffold and its baselines, timed in one run. Let nothing else use the machine.

    python benchmarks/speed.py [TASK_DIR] [--only stock,reference,default] [--repeats 3] [--slow-repeats 1] [--rows N]

The task needs the columns that conf/reference.yaml names. Figures are medians over the repeats. The cases are:

    reference    leaffold with conf/reference.yaml, and one plain XGBoost process on its feature table
    two-workers  the same fit with workers=2
    default      leaffold with only the column roles set
    stock        stock_spark.py
    stack, sklearn, vw, one-row    see baselines.py
"""

import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import baselines
import pandas as pd
from generated_task import FORUM_POSTS_ROW_COUNT
from harness import REFERENCE_CONFIG, BenchmarkTask, create_list_type, create_parser, open_task
from processes import LEAFFOLD, measure_command

import leaffold

# Like stock_spark.py, this times scoring in a session that has run before, and writes only these columns.
BATCH_PREDICT_SCRIPT = """
import sys, time, leaffold
from leaffold.spark.cluster.session import get_session
fit_directory, data_path = sys.argv[1:]
df = get_session().read.parquet(data_path)
model = leaffold.load(fit_directory + "/model")
for _ in range(2):
    start = time.perf_counter()
    predictions = model.predict(df).select("row_id", "discussed", "probability")
    predictions.write.mode("overwrite").parquet(fit_directory + "/predictions")
print(time.perf_counter() - start)
"""
FIRST_SCORE_SCRIPT = """
import sys, leaffold, pyarrow.parquet
fit_directory, data_path = sys.argv[1:]
row = next(pyarrow.parquet.ParquetFile(data_path).iter_batches(1)).to_pandas()
leaffold.load(fit_directory + "/model").predict(row)
"""
STOCK_FIT_STAGES = "start", "text", "leaves_fit", "leaves_emit", "train"
HEADLINE_CASES = "stock", "reference", "default"
HEADLINE_METRICS = {
    "fit": "Whole fit, s",
    "text": "Text stage, s",
    "leaves_emit": "Leaf ids, s",
    "train": "XGBoost, s",
    "predict": "Batch predict, s",
    "auc": "Test AUC",
    "peak GiB": "Peak GiB",
}

type Metrics = dict[str, float]


class Comparison(NamedTuple):
    """Two timings of the same work, each given as a case and one of its metrics."""

    work: str
    leaffold: tuple[str, str]
    baseline: tuple[str, str]


COMPARISONS = [
    Comparison("Whole fit", ("reference", "fit"), ("stock", "fit")),
    Comparison("Text stage", ("reference", "text"), ("stock", "text")),
    Comparison("Text stage", ("reference", "text"), ("sklearn", "text")),
    Comparison("Text stage", ("reference", "text"), ("vw", "text")),
    Comparison("Leaf ids", ("reference", "leaves_emit"), ("stock", "leaves_emit")),
    Comparison("XGBoost", ("reference", "train"), ("stock", "train")),
    Comparison("XGBoost", ("reference", "train"), ("reference", "plain XGBoost")),
    Comparison("XGBoost on two workers", ("two-workers", "train"), ("stock", "train")),
    Comparison("XGBoost on two workers", ("two-workers", "train"), ("reference", "plain XGBoost")),
    Comparison("Batch predict", ("reference", "predict"), ("stock", "predict")),
    Comparison("Default fit", ("default", "fit"), ("stock", "fit")),
    Comparison("Default fit", ("default", "fit"), ("stack", "fit")),
    Comparison("One row, median", ("one-row", "leaffold median"), ("one-row", "stack median")),
    Comparison("One row, 99th percentile", ("one-row", "leaffold p99"), ("one-row", "stack p99")),
]


def measure_script(name: str, *arguments: str | Path) -> Metrics:
    """Run a script of this directory, and return the JSON of its last line with its peak memory."""
    measurement = measure_command(sys.executable, Path(__file__).with_name(name), *arguments)
    return json.loads(measurement.stdout.splitlines()[-1]) | {"peak GiB": measurement.peak_memory.total}


def measure_baseline(name: str, task: BenchmarkTask) -> Metrics:
    return measure_script("baselines.py", name, task.directory)


def measure_stock_spark(task: BenchmarkTask) -> Metrics:
    metrics = measure_script("stock_spark.py", task.directory)
    return metrics | {"fit": sum(metrics[stage] for stage in STOCK_FIT_STAGES)}


def measure_fit(task: BenchmarkTask, fit_directory: str, *options: str | Path) -> Metrics:
    measurement = measure_command(LEAFFOLD, "fit", "--data", task.train_path, "--out", fit_directory, *options)
    metrics = json.loads(Path(fit_directory, "metrics.json").read_text())["seconds"]
    metrics |= {"fit": measurement.seconds, "peak GiB": measurement.peak_memory.total}
    return metrics | task.evaluate_model(leaffold.load(f"{fit_directory}/model"))


def measure_scoring(task: BenchmarkTask, fit_directory: str) -> Metrics:
    test_file = min(task.test_path.glob("*.parquet"), default=task.test_path)
    first_score = measure_command(sys.executable, "-c", FIRST_SCORE_SCRIPT, fit_directory, test_file)
    batch_predict = measure_command(sys.executable, "-c", BATCH_PREDICT_SCRIPT, fit_directory, task.train_path)
    return {"first score": first_score.seconds, "predict": float(batch_predict.stdout)}


def measure_reference(task: BenchmarkTask) -> Metrics:
    with tempfile.TemporaryDirectory() as fit_directory:
        metrics = measure_fit(task, fit_directory, "--conf", REFERENCE_CONFIG) | measure_scoring(task, fit_directory)
        features = pd.read_parquet(f"{fit_directory}/features", columns=[baselines.LABEL, *baselines.SCORE_COLUMNS])
        metrics["text loss"] = baselines.compute_text_loss(features[baselines.LABEL], features[baselines.SCORE_COLUMNS])
        metrics["plain XGBoost"] = measure_script("baselines.py", "xgboost", fit_directory)["train"]
        metrics["--help"] = measure_command(LEAFFOLD, "--help").seconds
        return metrics


def measure_two_workers(task: BenchmarkTask) -> Metrics:
    with tempfile.TemporaryDirectory() as fit_directory:
        return measure_fit(task, fit_directory, "--conf", REFERENCE_CONFIG, "--set", "workers=2")


def measure_default(task: BenchmarkTask) -> Metrics:
    with tempfile.TemporaryDirectory() as fit_directory:
        return measure_fit(task, fit_directory, "--conf", task.config_path) | measure_scoring(task, fit_directory)


CASES: dict[str, Callable[[BenchmarkTask], Metrics]] = {
    "reference": measure_reference,
    "two-workers": measure_two_workers,
    "stock": measure_stock_spark,
    "default": measure_default,
    **{name: partial(measure_baseline, name) for name in baselines.TASK_BASELINES},
}


def print_headline_table(results: dict[str, Metrics]) -> None:
    if columns := {case: results[case] for case in HEADLINE_CASES if case in results}:
        table = pd.DataFrame(columns).loc[list(HEADLINE_METRICS)].rename(index=HEADLINE_METRICS)
        print(table.round(3).to_string())


def print_comparisons(results: dict[str, Metrics]) -> None:
    """Print the comparisons for which both cases have run."""
    rows = []
    for work, (case, metric), (baseline_case, baseline_metric) in COMPARISONS:
        if case in results and baseline_case in results:
            seconds = results[case][metric]
            baseline_seconds = results[baseline_case][baseline_metric]
            rows.append((work, seconds, f"{baseline_case}: {baseline_metric}", baseline_seconds))
    if rows:
        table = pd.DataFrame(rows, columns=["work", "leaffold seconds", "baseline", "baseline seconds"])
        table["speed-up"] = table["baseline seconds"] / table["leaffold seconds"]
        print(table.round(5).to_string(index=False))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("task", type=Path, nargs="?", metavar="TASK_DIR")
    parser.add_argument("--only", type=create_list_type(CASES), default=list(CASES), help="comma-separated cases")
    parser.add_argument("--repeats", type=int, default=3, help="for the reference case")
    parser.add_argument("--slow-repeats", type=int, default=1, help="for the other cases, which take minutes")
    parser.add_argument("--rows", type=int, default=FORUM_POSTS_ROW_COUNT, help="training rows of the generated task")
    options = parser.parse_args()
    results = {}
    with open_task(options.task, options.rows) as task:
        for case in options.only:
            if baselines.report_missing_package(case):
                continue
            repeat_count = options.repeats if case == "reference" else options.slow_repeats
            medians = pd.DataFrame([CASES[case](task) for _ in range(repeat_count)]).median()
            print(case, medians.round(5).to_dict(), flush=True)
            results[case] = medians.to_dict()
    print_headline_table(results)
    print_comparisons(results)


if __name__ == "__main__":
    main()
