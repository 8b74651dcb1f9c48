"""Test loss with default settings against the best baseline, and what each part of the recipe adds.

    python benchmarks/accuracy.py [TASK_DIR...] [--baseline-results FILE] [--parts] [--rows N]

The default fit runs through the command, so its time includes Spark's start-up.
"""

import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
from harness import (
    SMALL_TASK_ROW_COUNT,
    BenchmarkTask,
    compute_geometric_mean,
    create_parser,
    open_tasks,
    silence_progress_log,
)
from processes import LEAFFOLD, measure_command

import leaffold

_WORD_MODELS = {"text_model.joint": False, "text_model.focus": False, "head.extras": []}
# Each recipe adds to the one before it, and the default follows the last.
PARTIAL_RECIPES = {
    "word models": _WORD_MODELS,
    "+ focus": _WORD_MODELS | {"text_model.focus": True},
    "+ joint model": {"head.extras": []},
}


def measure_default_fit(task: BenchmarkTask) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = ["--data", task.train_path, "--conf", task.config_path, "--out", output_directory]
        measurement = measure_command(LEAFFOLD, "fit", *arguments)
        model = leaffold.load(f"{output_directory}/model")
        return task.evaluate_model(model) | {"seconds": measurement.seconds}


def compute_partial_loss(task: BenchmarkTask, recipe: dict[str, Any]) -> float:
    settings = {"leaves.blocks": [], "head.kind": "xgboost"} | recipe
    model = leaffold.fit(pd.read_parquet(task.train_path), conf=task.config_path, **settings)
    return task.evaluate_model(model)["loss"]


def print_results(results: pd.DataFrame, best_losses: pd.Series | None) -> None:
    """`results` and `best_losses` are indexed by task name."""
    table = results.drop(columns=list(PARTIAL_RECIPES), errors="ignore")
    if best_losses is not None:
        table["best baseline"] = best_losses
        table["ratio"] = table["loss"] / table["best baseline"]
        for name in table.index[table["ratio"].isna()]:
            print(f"Skipped the baselines on {name}: --baseline-results has no line for that task.")
        table.loc["geometric mean"] = compute_geometric_mean(table[["ratio"]])
    print(table.round(4).to_string(na_rep=""))


def print_partial_recipes(results: pd.DataFrame) -> None:
    losses = results[[*PARTIAL_RECIPES, "loss"]].rename(columns={"loss": "default"})
    losses.loc["ratio to the previous recipe"] = compute_geometric_mean(losses / losses.shift(axis=1))
    print(losses.round(4).to_string(na_rep=""))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("tasks", type=Path, nargs="*", metavar="TASK_DIR")
    parser.add_argument("--baseline-results", type=Path, help="a JSON line per task and baseline, with task and loss")
    parser.add_argument("--parts", action="store_true", help="also fit the partial recipes")
    parser.add_argument("--rows", type=int, default=SMALL_TASK_ROW_COUNT, help="training rows of the generated task")
    options = parser.parse_args()
    silence_progress_log()
    best_losses = None
    if options.baseline_results:
        best_losses = pd.read_json(options.baseline_results, lines=True).groupby("task")["loss"].min()
    else:
        print("Skipped the baselines: --baseline-results was not given.")

    results_by_task = {}
    with open_tasks(options.tasks, options.rows) as tasks:
        for task in tasks:
            result = measure_default_fit(task)
            if options.parts:
                result |= {name: compute_partial_loss(task, recipe) for name, recipe in PARTIAL_RECIPES.items()}
            print(task.name, result, flush=True)
            results_by_task[task.name] = result
    results = pd.DataFrame(results_by_task, dtype=float).T
    print_results(results, best_losses)
    if options.parts:
        print_partial_recipes(results)


if __name__ == "__main__":
    main()
