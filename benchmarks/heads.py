"""Heads, leaf modes and blocks, by test loss over several seeds.

    python benchmarks/heads.py results.jsonl [TASK_DIR...] --study heads|leaves|trees [--seeds 3] [--rows N]

The stages run on one worker, without Spark, and all variants of a task and seed share one text stage. Results are
appended to the file, and those already in it are not computed again.
"""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from harness import SMALL_TASK_ROW_COUNT, BenchmarkTask, compute_geometric_mean, create_parser, open_tasks

from leaffold.config import Config
from leaffold.core.leaves.leaf_set import LeafSet
from leaffold.core.metrics_schema import FitMetrics
from leaffold.core.stages.head import HeadStageResult
from leaffold.core.stages.text import TextStageResult
from leaffold.io.config_file import load_config
from leaffold.model import Model
from leaffold.pipeline.in_memory import InMemoryPipeline

XGBOOST = {"library": "xgboost"}
LIGHTGBM = {"library": "lightgbm"}
FOUR_BLOCKS = [XGBOOST, LIGHTGBM, XGBOOST | {"depth": 3}, LIGHTGBM | {"depth": 3}]
LEAF_SETTINGS = {
    "held_out": {"leaves.mode": "held_out"},
    "in_sample": {"leaves.mode": "in_sample"},
    "one block": {"leaves.blocks": [XGBOOST]},
    "no leaves": {"leaves.blocks": []},
}
HEAD_VARIANTS = {
    **{kind: {"head.kind": kind} for kind in ("xgboost", "linear", "leafnet", "boosted_leafnet", "blend")},
    "blend of xgboost and linear": {"head.kind": "blend", "head.members": ["xgboost", "linear"]},
}
LEAF_VARIANTS = {
    **{
        f"{kind}, {name}": {"head.kind": kind} | settings
        for kind in ("leafnet", "linear")
        for name, settings in LEAF_SETTINGS.items()
    },
    "leafnet, four blocks": {"head.kind": "leafnet", "leaves.blocks": FOUR_BLOCKS},
}
TREE_VARIANTS = {f"xgboost, leaf {form}": {"head.leaves": form} for form in ("score", "categories")}
VARIANTS: dict[str, dict[str, Any]] = HEAD_VARIANTS | LEAF_VARIANTS | TREE_VARIANTS
STUDIES = {
    "heads": list(HEAD_VARIANTS),
    "leaves": ["xgboost", "linear", "leafnet", *LEAF_VARIANTS],
    "trees": ["xgboost", *TREE_VARIANTS],
}


class VariantPipeline(InMemoryPipeline):
    """Reuses the output of an earlier text stage, and records the CPU time of the head stage."""

    def __init__(self, table: pa.Table, config: Config, text_output: tuple[pa.Table, TextStageResult]):
        super().__init__(table, config)
        self.text_output = text_output
        self.head_cpu_seconds = 0.0

    def run_text_stage(self) -> tuple[pa.Table, TextStageResult]:
        return self.text_output

    def run_head_stage(self, table: pa.Table, text: TextStageResult, leaves: LeafSet) -> HeadStageResult:
        start = time.process_time()
        result = super().run_head_stage(table, text, leaves)
        self.head_cpu_seconds = time.process_time() - start
        return result


def create_config(task: BenchmarkTask, seed: int, settings: dict[str, Any]) -> Config:
    """`seed` changes the folds, the booster's subsamples and the networks' initial weights."""
    seeds = dict.fromkeys(("folds.seed", "booster.seed", "head.network.seed"), seed)
    return load_config(task.config_path, {"folds.holdout": 0} | seeds | settings)


def compute_mean_epochs(metrics: FitMetrics) -> float | None:
    """Return the epochs at the lowest validation loss, summed over the stages and averaged over the folds."""
    if metrics["head"] not in ("leafnet", "boosted_leafnet"):
        return None
    epochs = [sum(fold["epochs"]) for fold in metrics[metrics["head"]]["validation"]]
    return float(np.mean(epochs)) if epochs else None


def evaluate_variants(task: BenchmarkTask, seed: int, variants: list[str]) -> Iterator[dict[str, Any]]:
    """Yield a line of the results file for each of `variants`."""
    if not variants:
        return
    train = pq.read_table(task.train_path)
    text_output = InMemoryPipeline(train, create_config(task, seed, {})).run_text_stage()
    for variant in variants:
        pipeline = VariantPipeline(train, create_config(task, seed, VARIANTS[variant]), text_output)
        fitted_model = pipeline.fit().model
        yield {
            "task": task.name,
            "seed": seed,
            "variant": variant,
            "loss": task.evaluate_model(Model(fitted_model))["loss"],
            "epochs": compute_mean_epochs(fitted_model.metrics),
            "cpu_seconds": pipeline.head_cpu_seconds,
            "weights": fitted_model.metrics.get("blend", {}).get("weights"),
        }


def append_missing_results(path: Path, tasks: list[BenchmarkTask], seed_count: int, variants: list[str]) -> None:
    path.touch()
    earlier_results = map(json.loads, path.read_text().splitlines())
    completed = {(result["task"], result["seed"], result["variant"]) for result in earlier_results}
    with path.open("a") as file:
        for seed in range(seed_count):
            for task in tasks:
                missing = [variant for variant in variants if (task.name, seed, variant) not in completed]
                for result in evaluate_variants(task, seed, missing):
                    print(json.dumps(result), file=file, flush=True)


def print_summary(results: pd.DataFrame, variants: list[str]) -> None:
    """Print each loss as a ratio to xgboost's: per task, and as a geometric mean with its range over the seeds."""
    losses = results.pivot(index=["task", "seed"], columns="variant", values="loss")[variants]
    mean_losses = losses.groupby("task").mean().T
    ratios_by_seed = losses.div(losses["xgboost"], axis=0).groupby("seed").apply(compute_geometric_mean)
    table = mean_losses / mean_losses.loc["xgboost"]
    table["geometric mean"] = compute_geometric_mean(ratios_by_seed)
    table["min"] = ratios_by_seed.min()
    table["max"] = ratios_by_seed.max()
    costs = results.groupby("variant")[["epochs", "cpu_seconds"]].mean()
    print(table.join(costs).round(4).to_string(na_rep=""))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("tasks", type=Path, nargs="*", metavar="TASK_DIR")
    parser.add_argument("--study", choices=STUDIES, action="append", required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=SMALL_TASK_ROW_COUNT, help="training rows of the generated task")
    options = parser.parse_intermixed_args()
    variants = list(dict.fromkeys(variant for study in options.study for variant in STUDIES[study]))
    with open_tasks(options.tasks, options.rows) as tasks:
        append_missing_results(options.results, tasks, options.seeds, variants)
    results = pd.read_json(options.results, lines=True)
    is_requested = results["task"].isin([task.name for task in tasks]) & (results["seed"] < options.seeds)
    print_summary(results[is_requested], variants)


if __name__ == "__main__":
    main()
