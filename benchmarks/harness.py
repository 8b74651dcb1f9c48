"""What the benchmark scripts share: task directories, the reference recipe, test metrics and argument parsing."""

import argparse
import json
import logging
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from generated_task import write_task
from sklearn import metrics

import leaffold

REPOSITORY = Path(__file__).resolve().parents[1]
REFERENCE_CONFIG = REPOSITORY / "conf" / "reference.yaml"
REFERENCE_RECIPE = yaml.safe_load(REFERENCE_CONFIG.read_text())
# The size of the generated task, for the benchmarks that fit many times.
SMALL_TASK_ROW_COUNT = 20_000


@dataclass(frozen=True)
class BenchmarkTask:
    """A directory with train.parquet, test.parquet, and task.json: a config that has only the task and column roles."""

    directory: Path

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def train_path(self) -> Path:
        return self.directory / "train.parquet"

    @property
    def test_path(self) -> Path:
        return self.directory / "test.parquet"

    @property
    def config_path(self) -> Path:
        return self.directory / "task.json"

    def read_config(self) -> dict[str, Any]:
        return json.loads(self.config_path.read_text())

    def evaluate_model(self, model: leaffold.Model, max_rows: int | None = None) -> dict[str, float]:
        """Return the test `loss`, which is RMSE or log loss, and for a binary task the `auc`."""
        test = pd.read_parquet(self.test_path)[:max_rows]
        labels = test[self.read_config()["label"]]
        predictions = model.predict(test)
        if not model.classes:
            return {"loss": metrics.root_mean_squared_error(labels, predictions.prediction)}
        probabilities = np.stack(predictions.probability).clip(1e-7, 1)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        result = {"loss": metrics.log_loss(labels, probabilities, labels=model.classes)}
        if len(model.classes) == 2:
            result["auc"] = metrics.roc_auc_score(labels, probabilities[:, 1])
        return result


@contextmanager
def open_tasks(directories: list[Path], generated_row_count: int) -> Iterator[list[BenchmarkTask]]:
    """Yield the tasks in `directories`, or if there are none, one generated task in a temporary directory."""
    if directories:
        tasks = [BenchmarkTask(directory.resolve()) for directory in directories]
        for task in tasks:
            for path in (task.config_path, task.train_path, task.test_path):
                if not path.exists():
                    raise SystemExit(f"The task directory {task.directory} has no {path.name}.")
        yield tasks
        return
    print(f"No task directory was given: generating a task with {generated_row_count:,} training rows.", flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, f"generated_{generated_row_count}")
        write_task(directory, generated_row_count)
        yield [BenchmarkTask(directory)]


@contextmanager
def open_task(directory: Path | None, generated_row_count: int) -> Iterator[BenchmarkTask]:
    """`open_tasks`, for a benchmark that takes one task."""
    with open_tasks([directory] if directory else [], generated_row_count) as (task,):
        yield task


def create_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def create_list_type(choices: Collection[str], separator: str = ",") -> Callable[[str], list[str]]:
    """Return an argparse `type` for a list of `choices`, so that a misspelled name fails before any run starts."""

    def parse_names(argument: str) -> list[str]:
        names = argument.split(separator)
        for name in names:
            if name not in choices:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of: {separator.join(choices)}")
        return names

    return parse_names


def silence_progress_log() -> None:
    logging.getLogger("leaffold").setLevel(logging.ERROR)


def compute_geometric_mean(ratios: pd.DataFrame) -> pd.Series:
    """Return the geometric mean of each column."""
    return np.exp(np.log(ratios).mean())
