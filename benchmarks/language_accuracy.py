"""Test loss and time with and without a language model, on the same rows.

    python benchmarks/language_accuracy.py [TASK_DIR...] [--modes tfidf,frozen] [--rows N] [--set KEY=VALUE]

The modes are tfidf (no language model), frozen, float32 (frozen, without int8), finetune, embeddings and svd.
Seconds are those of the fit, in a Spark session that is already running.
"""

import time
from pathlib import Path

import pandas as pd
from harness import create_list_type, create_parser, open_tasks, silence_progress_log

import leaffold
from leaffold.config import parse_assignments
from leaffold.demo import products

# The keys that each mode sets in the `language_model` section.
MODES = {
    **{mode: {"mode": mode} for mode in ("frozen", "finetune", "embeddings", "svd")},
    "float32": {"precision": "float32"},
    "tfidf": {"name": None},
}
_GENERATED_ROW_COUNT = 2000


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("tasks", type=Path, nargs="*", metavar="TASK_DIR")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--modes", type=create_list_type(MODES), default="tfidf,frozen")
    parser.add_argument("--rows", type=int, help="train on the first rows only")
    parser.add_argument("--test-rows", type=int, help="test on the first rows only")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    overrides = parse_assignments(options.set)
    silence_progress_log()
    with open_tasks(options.tasks, options.rows or _GENERATED_ROW_COUNT) as tasks:
        # This starts Spark, so that no timed fit includes its start-up.
        leaffold.fit(products(200), "clicked")
        for task in tasks:
            train = pd.read_parquet(task.train_path)[: options.rows]
            for mode in options.modes:
                settings = {"language_model": {"name": options.model} | MODES[mode]} | overrides
                start = time.perf_counter()
                model = leaffold.fit(train, conf=task.config_path, **settings)
                seconds = time.perf_counter() - start
                loss = task.evaluate_model(model, options.test_rows)["loss"]
                print(f"{task.name:20}{mode:12}loss {loss:.4f}{seconds:8.0f} s", flush=True)


if __name__ == "__main__":
    main()
