"""Encoding on the CPU: leaffold against sentence-transformers' default `encode`, on the same texts and cores.

    python benchmarks/language_speed.py [TASK_DIR...] [--model NAME] [--rows N]

Both get each column's distinct texts, so leaffold gains nothing here from encoding a repeated text once. They
alternate, and the faster of two rounds counts. Loading the models is not timed.
"""

import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from harness import BenchmarkTask, create_parser, open_tasks

from leaffold.config.language_model import LanguageModelConfig
from leaffold.core.transformers.libraries import import_library
from leaffold.io.huggingface.pretrained import load_transformer

ROUND_COUNT = 2
BASELINE = "sentence-transformers"

type Encoder = Callable[[list[str]], np.ndarray]


def read_distinct_texts(task: BenchmarkTask, row_count: int) -> list[list[str]]:
    """Return the distinct texts of each text column, in a sample of `row_count` rows."""
    table = pd.read_parquet(task.train_path)
    sample = table.sample(min(row_count, len(table)), random_state=0)
    return [sample[name].dropna().unique().tolist() for name in task.read_config()["text"]]


def time_encoder(encode: Encoder, columns: list[list[str]]) -> tuple[float, np.ndarray]:
    """Return the seconds, and the vectors at unit length."""
    start = time.perf_counter()
    vectors = np.vstack([encode(texts) for texts in columns])
    seconds = time.perf_counter() - start
    return seconds, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def compare_encoders(encoders: dict[str, Encoder], columns: list[list[str]]) -> str:
    """Return a line with each encoder's throughput, and the speed-up and agreement if the baseline is among them."""
    min_seconds = dict.fromkeys(encoders, np.inf)
    vectors = {}
    for _ in range(ROUND_COUNT):
        for name, encode in encoders.items():
            seconds, vectors[name] = time_encoder(encode, columns)
            min_seconds[name] = min(min_seconds[name], seconds)
    text_count = sum(map(len, columns))
    rates = ", ".join(f"{name} {text_count / seconds:,.0f}" for name, seconds in min_seconds.items())
    summary = f"texts per second: {rates}"
    if BASELINE in encoders:
        speed_up = min_seconds[BASELINE] / min_seconds["leaffold"]
        mean_cosine = (vectors[BASELINE] * vectors["leaffold"]).sum(axis=1).mean()
        summary += f"; {speed_up:.2f}x; mean cosine {mean_cosine:.4f}"
    return summary


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("tasks", type=Path, nargs="*", metavar="TASK_DIR")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int, default=800)
    options = parser.parse_args()
    transformer = load_transformer(LanguageModelConfig(name=options.model))
    encoders: dict[str, Encoder] = {}
    if find_spec("sentence_transformers"):
        baseline = import_library("sentence_transformers").SentenceTransformer(options.model, device="cpu")
        encoders[BASELINE] = baseline.encode
    else:
        print(f"Skipped {BASELINE}: it needs `pip install {BASELINE}`.")
    encoders["leaffold"] = transformer.encode
    for encode in encoders.values():
        encode(["Warm up."] * 8)
    print(f"{options.model}, {transformer.precision}, {import_library('torch').get_num_threads()} threads")
    with open_tasks(options.tasks, options.rows) as tasks:
        for task in tasks:
            print(f"{task.name}: {compare_encoders(encoders, read_distinct_texts(task, options.rows))}", flush=True)


if __name__ == "__main__":
    main()
