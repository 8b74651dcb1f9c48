"""Bounded samples and summaries that the workers return for the report, from rows that they already hold.

They quote the data, so they stay out of the saved model and of metrics.json.
"""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leaffold.core.data import hashing, values
from leaffold.core.data.shard import DataShard
from leaffold.core.features.featurizer import Featurizer
from leaffold.core.inspection.data_issues import detect_data_issues
from leaffold.core.inspection.importance import normalize_shares
from leaffold.core.inspection.joint import compute_joint_contributions
from leaffold.core.inspection.words import TopWords, find_top_words, get_word_models
from leaffold.core.serialization import serializable

if TYPE_CHECKING:
    from leaffold.config import Config

MAX_QUOTED_CHARACTERS = 240
_MAX_QUOTED_ROWS = 4000
_MAX_QUOTED_COLUMNS = 40
_MAX_PLOTTED_ROWS = 20_000
# Limits on the texts that are tokenized to map hash buckets back to words.
_MAX_SAMPLED_TEXTS = 5000
_MAX_SAMPLED_TEXT_CHARACTERS = 2000
_MAX_SAMPLED_BYTES = 1_000_000
_MAX_WORDS = 15
_MAX_WORDS_PER_CLASS = 8
_MAX_JOINT_ROWS = 500
_MAX_JOINT_OUTPUTS = 10


@serializable("stage_text_samples")
@dataclass
class TextSamples:
    """What the first stage contributes to the report.

    Attributes:
        warnings: The result of `detect_data_issues`.
        words: By text column, the top words of each output.
        joint_importance: Each input column's share in the variation of the joint model's margins.
        quoted_keys: The `HoldoutSample.key` of each row of `quoted_rows`.
        quoted_rows: The bytes of an Arrow stream of some holdout rows, for `read_quoted_rows`.
    """

    warnings: list[str] = field(default_factory=list)
    words: dict[str, list[TopWords]] = field(default_factory=dict)
    joint_importance: dict[str, float] = field(default_factory=dict)
    quoted_keys: np.ndarray | None = None
    quoted_rows: np.ndarray | None = None


@serializable("stage_holdout_sample")
@dataclass
class HoldoutSample:
    """A value per sampled row. `probability` is that of the second class, or in multiclass of the predicted one."""

    key: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    loss: np.ndarray
    prediction: np.ndarray
    probability: np.ndarray


@dataclass
class ReportSamples:
    text: TextSamples
    holdout: HoldoutSample | None


def collect_text_samples(
    shard: DataShard, input_table: pa.Table, featurizer: Featurizer, roles: dict[str, str], config: "Config"
) -> TextSamples:
    """Return the first stage's samples on rank 0, and empty ones elsewhere. This is a collective call.

    `input_table` holds the rows of `shard` in their input order.
    """
    quoted_keys, quoted_rows = _allgather_quoted_rows(shard, featurizer)
    if shard.communicator.rank or not len(shard):
        return TextSamples()
    max_words = _MAX_WORDS_PER_CLASS if shard.target.has_output_per_class else _MAX_WORDS
    words = {}
    for tfidf, weights in get_word_models(featurizer):
        texts = _sample_texts(shard.table[tfidf.column])
        words[tfidf.column] = find_top_words(tfidf, weights[featurizer.folds.refit_model_index], texts, max_words)
    return TextSamples(
        warnings=detect_data_issues(shard, input_table, roles, random_folds=not (config.group or config.time)),
        words=words,
        joint_importance=_compute_joint_importance(shard, featurizer),
        quoted_keys=quoted_keys,
        quoted_rows=quoted_rows,
    )


def collect_holdout_sample(holdout: DataShard, margins: np.ndarray) -> HoldoutSample:
    """Return a sample of all workers' holdout rows of positive weight. This is a collective call."""
    task = holdout.target.task
    mask = holdout.allreduce_sample_mask(np.ones(len(holdout), bool), _MAX_PLOTTED_ROWS) & (holdout.weight > 0)
    y = holdout.y[mask]
    margins = margins[mask].astype(np.float64)
    local_sample = HoldoutSample(
        key=_compute_row_keys(holdout, mask),
        y=y,
        weight=holdout.weight[mask],
        loss=task.compute_losses(margins, y),
        prediction=task.predict(margins),
        probability=task.to_scores(margins).max(axis=1),
    )
    worker_arrays = holdout.communicator.allgather(vars(local_sample))
    names = [sample_field.name for sample_field in fields(HoldoutSample)]
    return HoldoutSample(**{name: np.concatenate([arrays[name] for arrays in worker_arrays]) for name in names})


def read_quoted_rows(samples: TextSamples) -> pa.Table:
    """Return the rows that correspond to `samples.quoted_keys`."""
    return pa.ipc.open_stream(pa.py_buffer(samples.quoted_rows)).read_all()


def _allgather_quoted_rows(shard: DataShard, featurizer: Featurizer) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return `quoted_keys` and `quoted_rows`. They are sampled in the first stage, since later ones get no text."""
    schema = featurizer.schema
    names = [*schema.ids, *schema.get_columns("text"), *schema.tabular.columns][:_MAX_QUOTED_COLUMNS]
    if not shard.folds.has_holdout or not names:
        return None, None
    indices = np.flatnonzero(shard.allreduce_sample_mask(shard.in_holdout, _MAX_QUOTED_ROWS))
    sample = shard.table.select(names).take(indices)
    columns = [values.to_texts(sample[name]) if schema.roles.get(name) == "text" else sample[name] for name in names]
    local_table = pa.table([_truncate_strings(column, MAX_QUOTED_CHARACTERS) for column in columns], names)
    keys, tables = zip(*shard.communicator.allgather((_compute_row_keys(shard, indices), local_table)), strict=True)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, tables[0].schema) as stream:
        for table in tables:
            stream.write_table(table.cast(tables[0].schema))
    return np.concatenate(keys), np.frombuffer(sink.getvalue(), np.uint8)


def _compute_row_keys(shard: DataShard, selection: np.ndarray) -> np.ndarray:
    """Hash the label too, since equal features can have different labels. `selection` is a mask or indices."""
    return hashing.mix_keys(shard.row_key[selection], shard.y[selection].view(np.uint64))


def _truncate_strings(column: values.Column, max_characters: int) -> values.Column:
    if not values.is_string(column.type):
        return column
    return pc.utf8_slice_codeunits(values.to_contiguous_array(column), 0, max_characters)


def _sample_texts(column: values.Column) -> pa.Array:
    """Rows are in hash order, so the first ones are a random sample."""
    texts = _truncate_strings(values.to_texts(column.slice(0, _MAX_SAMPLED_TEXTS)), _MAX_SAMPLED_TEXT_CHARACTERS)
    _, offsets = values.get_utf8_buffers(texts)
    return texts.slice(0, int(offsets.searchsorted(_MAX_SAMPLED_BYTES)))


def _compute_joint_importance(shard: DataShard, featurizer: Featurizer) -> dict[str, float]:
    """Return each column's share of the mean absolute deviation of the joint model's terms.

    In multiclass, the rows are assigned round-robin to the first `_MAX_JOINT_OUTPUTS` outputs.
    """
    table = shard.table.slice(0, _MAX_JOINT_ROWS)
    outputs = np.arange(table.num_rows) % min(shard.target.output_count, _MAX_JOINT_OUTPUTS)
    models = np.full(table.num_rows, featurizer.folds.refit_model_index)
    deviations = {}
    for name, terms in compute_joint_contributions(featurizer, table, models, outputs).items():
        output_means = np.bincount(outputs, terms) / np.bincount(outputs)
        deviations[name] = np.abs(terms - output_means[outputs]).mean()
    return normalize_shares(deviations)
