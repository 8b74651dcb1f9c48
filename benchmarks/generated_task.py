"""Write a generated task with the columns, text lengths and cardinalities of the forum posts task.

    python benchmarks/generated_task.py OUTPUT_DIR [--rows 450000]

The benchmarks use it when they get no task directory. Its words are random letters with Zipf frequencies, so it is
suitable for timing, but its losses say nothing about real text.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from shapes import VOCABULARY_SIZE, generate_vocabulary, sample_zipf

FORUM_POSTS_ROW_COUNT = 450_000
ROLES = {
    "id": "row_id",
    "label": "discussed",
    "task": "binary",
    "text": ["title", "body"],
    "numeric": ["created", "is_self", "log_score"],
    "categorical": ["forum", "domain"],
}
_MIN_ROW_COUNT = 100
_TRAIN_ROWS_PER_TEST_ROW = 9
_TRAIN_FILE_COUNT = 8
_TEST_FILE_COUNT = 2
_FORUM_COUNT = 600
_DOMAIN_COUNT = 30_000
# Only a self post has a body, and it has no external domain.
_SELF_POST_FRACTION = 0.3
_MEAN_TITLE_WORDS = 10
_MEAN_BODY_WORDS = 140
# In seconds since the epoch.
_CREATED_RANGE = 1_300_000_000, 1_377_000_000


class PostGenerator:
    """Generates rows that share one vocabulary, and one effect on the label per word and category."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.vocabulary = pa.array(generate_vocabulary(self.random), pa.string())
        self.word_effects = self.random.normal(scale=0.5, size=VOCABULARY_SIZE)
        self.forum_effects = self.random.normal(scale=0.6, size=_FORUM_COUNT)
        self.domain_effects = self.random.normal(scale=0.3, size=_DOMAIN_COUNT)

    def generate_posts(self, row_ids: np.ndarray) -> pa.Table:
        random = self.random
        row_count = len(row_ids)
        is_self = random.random(row_count) < _SELF_POST_FRACTION
        titles, title_logits = self._generate_texts(random.geometric(1 / _MEAN_TITLE_WORDS, row_count))
        body_lengths = np.where(is_self, random.geometric(1 / _MEAN_BODY_WORDS, row_count), 0)
        bodies, body_logits = self._generate_texts(body_lengths)
        forum_ids = random.integers(_FORUM_COUNT, size=row_count)
        domain_ids = np.where(is_self, 0, sample_zipf(random, _DOMAIN_COUNT, row_count))
        log_score = np.log1p(random.lognormal(3.7, 1.3, row_count).round())

        logits = title_logits + body_logits + self.forum_effects[forum_ids] + self.domain_effects[domain_ids]
        # An interaction, which the trees can learn and the linear models cannot.
        logits += np.where(is_self, 0.8, 0.2) * (log_score - 3.7)
        return pa.table(
            {
                "row_id": row_ids,
                "title": titles,
                "body": pc.if_else(is_self, bodies, None),
                "forum": [f"forum{forum_id}" for forum_id in forum_ids],
                "domain": [f"site{domain_id}" for domain_id in domain_ids],
                "is_self": is_self.astype(np.int64),
                "created": random.integers(*_CREATED_RANGE, size=row_count),
                "log_score": log_score,
                "discussed": (logits + random.logistic(size=row_count) > 0).astype(np.int64),
            }
        )

    def _generate_texts(self, word_counts: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """Return a text of each length in `word_counts`, and its contribution to the label's logit."""
        offsets = np.concatenate([[0], word_counts.cumsum()])
        word_ids = sample_zipf(self.random, VOCABULARY_SIZE, offsets[-1])
        word_lists = pa.ListArray.from_arrays(offsets, self.vocabulary.take(word_ids))
        row_indices = np.repeat(np.arange(len(word_counts)), word_counts)
        effect_sums = np.bincount(row_indices, self.word_effects[word_ids], minlength=len(word_counts))
        return pc.binary_join(word_lists, " "), effect_sums / np.sqrt(np.maximum(word_counts, 1))


def write_task(directory: Path, row_count: int) -> None:
    """Write task.json, train.parquet with `row_count` rows, and test.parquet. The same arguments give the same rows."""
    if row_count < _MIN_ROW_COUNT:
        raise SystemExit(f"--rows must be at least {_MIN_ROW_COUNT}, not {row_count}.")
    if directory.exists() and any(directory.iterdir()):
        raise SystemExit(f"The output directory {directory} is not empty.")
    generator = PostGenerator()
    row_ids = np.arange(row_count + row_count // _TRAIN_ROWS_PER_TEST_ROW)
    splits = {
        "train.parquet": np.array_split(row_ids[:row_count], _TRAIN_FILE_COUNT),
        "test.parquet": np.array_split(row_ids[row_count:], _TEST_FILE_COUNT),
    }
    for name, partitions in splits.items():
        (directory / name).mkdir(parents=True)
        for index, partition in enumerate(partitions):
            pq.write_table(generator.generate_posts(partition), directory / name / f"part-{index}.parquet")
    (directory / "task.json").write_text(json.dumps(ROLES, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--rows", type=int, default=FORUM_POSTS_ROW_COUNT, help="the number of training rows")
    options = parser.parse_args()
    write_task(options.output_directory, options.rows)


if __name__ == "__main__":
    main()
