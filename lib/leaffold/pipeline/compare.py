"""`leaffold compare`: other ensembles on the feature table, with its folds."""

from typing import Any

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from leaffold.core.data import values
from leaffold.core.data.folds import HOLDOUT_FOLD
from leaffold.core.data.row_keys import hash_rows
from leaffold.core.data.shard import FOLD, DataShard
from leaffold.core.features.featurizer import Featurizer
from leaffold.core.fitted_model import validate_columns
from leaffold.core.inspection.learners import compare_learners
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.runtime.resources import count_cores
from leaffold.core.stages.head import select_head_rows
from leaffold.log import log
from leaffold.pipeline.summary import format_interval
from leaffold.spark.execution.collect import collect_arrow
from leaffold.spark.names import quote_column

# scikit-learn's learners run on one machine, so all get the same sample.
SAMPLE_ROWS = 20_000


def compare_on_table(table: DataFrame, featurizer: Featurizer, weight: str | None) -> list[dict[str, Any]]:
    """Print the learners' ranking, and return it. The holdout is not used."""
    target = featurizer.target
    folds = featurizer.folds
    encoder = featurizer.encoder
    group_columns = [name for name in folds.key_roles if name not in featurizer.schema.roles]
    optional_columns = [name for name in (weight, folds.time) if name]
    names = list(dict.fromkeys([FOLD, target.column, *encoder.columns, *group_columns, *optional_columns]))
    validate_columns(table.columns, names)
    columns = [quote_column(name) for name in names]
    training = table.where(F.col(FOLD) != HOLDOUT_FOLD).select(*columns)
    sample = collect_arrow(training.orderBy(F.xxhash64(*columns)).limit(SAMPLE_ROWS))
    keys = hash_rows(sample, dict.fromkeys(group_columns or encoder.columns, "categorical"))
    weights = values.to_float64(sample[weight], weight) if weight else np.ones(len(sample))
    y = target.encode(sample[target.column])
    communicator = Communicator(threads=count_cores())
    split_index = sample[FOLD].to_numpy()
    shard = DataShard(sample, y, weights / weights.mean(), split_index, keys, keys, folds, target, communicator)
    log.info("Comparing learners ...")
    results = compare_learners(select_head_rows(shard, featurizer), encoder)
    total_row_count = training.count() if len(sample) == SAMPLE_ROWS else len(sample)
    _log_ranking(results, target.task.loss_metric, len(sample), total_row_count)
    return results


def _log_ranking(results: list[dict[str, Any]], loss_metric: str, sample_size: int, total_row_count: int) -> None:
    best = results[0]
    other_metrics = [name for name in best["intervals"] if name != loss_metric]
    headings = "".join(f"{name:<10}" for name in other_metrics)
    log.info(f"{'rank':<6}{'learner':<19}{loss_metric:<10}{'95% interval':<20}{headings}seconds")
    for rank, result in enumerate(results, 1):
        interval = format_interval(result["intervals"][loss_metric])
        cells = "".join(f"{result[name]:<10.4f}" for name in other_metrics)
        log.info(
            f"{rank:<6}{result['learner']:<19}{result[loss_metric]:<10.4f}{interval:<20}{cells}{result['seconds']:.1f}"
        )
    scope = f"the same sample of {sample_size:,} of the" if sample_size < total_row_count else "all"
    log.info(
        "scikit-learn's learners cannot be distributed, so every learner ran on the driver, "
        f"on {scope} {total_row_count:,} training rows.\n"
        f"The figures are out of fold, on {best['rows']:,} rows in {best['folds']} folds."
    )
