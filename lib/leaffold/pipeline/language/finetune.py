"""Fine-tuning on Spark. Each fold's model is one task, which streams its rows in step order."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from leaffold.config.language_model import LanguageModelConfig
from leaffold.core import serialization
from leaffold.core.data.shard import FOLD
from leaffold.core.features.featurizer import Featurizer
from leaffold.core.features.finetuned import FineTunedScores, get_required_models, serialize_adapter
from leaffold.core.tasks.target import Target
from leaffold.core.transformers.adapters import TrainingState, initialize_training, train_adapter
from leaffold.core.transformers.libraries import import_library, limit_torch_threads
from leaffold.core.transformers.transformer import Transformer
from leaffold.io.storage import Location
from leaffold.log import log
from leaffold.pipeline.language.chunks import load_on_worker, run_in_chunks
from leaffold.pipeline.language.training_batches import (
    StepRange,
    assign_steps,
    read_training_batches,
    select_training_rows,
)
from leaffold.spark.cluster.allocation import Cluster
from leaffold.spark.execution.broadcast import Broadcast
from leaffold.spark.execution.collect import collect_arrow
from leaffold.spark.execution.udf import OutputColumn, apply_udf
from leaffold.spark.names import quote_column

_LABEL_SAMPLE_SIZE = 10_000
_MIN_STEPS_PER_CHUNK = 2
_RESULT_SCHEMA = "model_index long, state binary, seconds double"


@dataclass
class _TrainingRun:
    """The training of one fold's model. `progress` is the fraction of `step_count` that `state` has completed."""

    split_indices: list[int]
    steps_per_epoch: int
    step_count: int
    progress: float
    state: TrainingState

    def get_step_range(self, end_progress: float) -> StepRange:
        start = int(self.progress * self.step_count)
        end = int(end_progress * self.step_count)
        return StepRange(self.split_indices, self.steps_per_epoch, start, end)


def finetune_models(
    table: DataFrame,
    featurizer: Featurizer,
    transformer: Transformer,
    config: LanguageModelConfig,
    cluster: Cluster,
    checkpoint_directory: Location | None,
) -> FineTunedScores:
    """Train an adapter per required model. Each chunk saves checkpoints, from which a rerun resumes."""
    text_columns = config.select_text_columns(featurizer.schema.roles)
    training_rows = select_training_rows(table, featurizer, text_columns)
    runs = _plan_runs(training_rows, featurizer, transformer, config, checkpoint_directory)
    broadcast = Broadcast(table.sparkSession, transformer)
    parallel_task_count = min(len(runs), cluster.slots)
    thread_count = cluster.local_cores // parallel_task_count if cluster.local_cores else None

    def train_chunk(_: float, end: float) -> float:
        pending_runs = {model_index: run for model_index, run in runs.items() if run.progress < end}
        task_seconds = _advance_runs(
            training_rows, pending_runs, end, broadcast, featurizer.target, config.learning_rate, thread_count
        )
        if checkpoint_directory:
            for model_index, run in pending_runs.items():
                checkpoint = serialization.to_bytes([run.progress, run.state])
                _get_checkpoint_file(checkpoint_directory, model_index).write(checkpoint)
        if not task_seconds:
            return 0.0
        return float(np.mean(task_seconds)) * math.ceil(len(task_seconds) / parallel_task_count)

    progress = min(run.progress for run in runs.values())
    step_counts = [run.step_count for run in runs.values()]
    resume_message = f"; {progress:.1%} was done before" if progress else ""
    log.info(f"  Models: {len(runs)}, steps in all: {sum(step_counts):,}{resume_message}")
    run_in_chunks("Fine-tuning", train_chunk, _MIN_STEPS_PER_CHUNK / min(step_counts), progress)
    adapter_files = [
        serialize_adapter(model_index, runs[model_index].state) if model_index in runs else None
        for model_index in range(len(featurizer.folds.training_masks))
    ]
    return FineTunedScores(transformer, text_columns, adapter_files)


def add_finetuned_scores(
    table: DataFrame, generator: FineTunedScores, featurizer: Featurizer, score_columns: list[str], slot_count: int
) -> DataFrame:
    """Replace the text columns with each row's out-of-fold scores, named `score_columns`."""
    folds = featurizer.folds
    target = featurizer.target

    def score_batch(worker_generator: FineTunedScores, batch: pa.Table) -> dict[str, np.ndarray]:
        model_indices = folds.model_by_split[folds.to_split_indices(batch[FOLD].to_numpy())]
        scores = worker_generator.transform(batch, model_indices, target)
        return dict(zip(score_columns, scores.T, strict=True))

    outputs = dict.fromkeys(score_columns, OutputColumn(T.FloatType()))
    scored = apply_udf(table.repartition(slot_count), generator, score_batch, [FOLD, *generator.texts], outputs)
    return scored.select(*(quote_column(column) for column in scored.columns if column not in generator.texts))


def _plan_runs(
    training_rows: DataFrame,
    featurizer: Featurizer,
    transformer: Transformer,
    config: LanguageModelConfig,
    checkpoint_directory: Location | None,
) -> dict[int, _TrainingRun]:
    """Return a run per model index, restored from its checkpoint if there is one."""
    folds = featurizer.folds
    target = featurizer.target
    split_sizes = {row["split_index"]: row["count"] for row in training_rows.groupBy("split_index").count().collect()}
    labels = training_rows.select("key", "split_index", "label")
    sample = collect_arrow(labels.orderBy("key", "label").limit(_LABEL_SAMPLE_SIZE))
    sample_y = target.encode(sample["label"])
    column_count = len(config.select_text_columns(featurizer.schema.roles))
    runs = {}
    for model_index in get_required_models(folds):
        split_indices = np.flatnonzero(folds.training_masks[model_index]).tolist()
        row_count = sum(split_sizes.get(split_index, 0) for split_index in split_indices)
        steps_per_epoch = max(1, round(row_count / config.batch_size))
        step_count = math.ceil(steps_per_epoch * config.epochs)
        checkpoint_file = _get_checkpoint_file(checkpoint_directory, model_index) if checkpoint_directory else None
        if checkpoint_file and checkpoint_file.exists():
            progress, state = serialization.from_bytes(checkpoint_file.read())
        else:
            progress = 0
            y = sample_y[np.isin(sample["split_index"].to_numpy(), split_indices)]
            state = initialize_training(transformer, column_count, target, y, config.rank, folds.seed)
        runs[model_index] = _TrainingRun(split_indices, steps_per_epoch, step_count, progress, state)
    return runs


def _advance_runs(
    training_rows: DataFrame,
    runs: dict[int, _TrainingRun],
    end_progress: float,
    broadcast: Broadcast,
    target: Target,
    learning_rate: float,
    thread_count: int | None,
) -> list[float]:
    """Train `runs` up to `end_progress`, and update them in place. Return the seconds of each run that had rows."""

    def train_partition(record_batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for model_index, batches in read_training_batches(record_batches, target):
            transformer = load_on_worker(broadcast)
            # Imported before the timer starts, so that the estimate of the remaining time excludes it.
            import_library("peft")
            run = runs[model_index]
            start_time = time.perf_counter()
            with limit_torch_threads(thread_count):
                state = train_adapter(transformer, run.state, batches, target, learning_rate, run.step_count)
            content = serialization.to_bytes(state)
            seconds = time.perf_counter() - start_time
            yield pa.RecordBatch.from_pylist([{"model_index": model_index, "state": content, "seconds": seconds}])

    steps = assign_steps(training_rows, {index: run.get_step_range(end_progress) for index, run in runs.items()})
    results = steps.mapInArrow(train_partition, _RESULT_SCHEMA).collect()  # type: ignore[arg-type]
    for result in results:
        runs[result["model_index"]].state = serialization.from_bytes(bytes(result["state"]))
    for run in runs.values():
        run.progress = end_progress
    return [result["seconds"] for result in results]


def _get_checkpoint_file(checkpoint_directory: Location, model_index: int) -> Location:
    return checkpoint_directory / f"{model_index}.zip"
