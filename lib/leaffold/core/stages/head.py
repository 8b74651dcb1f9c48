"""The last stage, as each worker runs it: train the head, and evaluate it and its baselines on the holdout."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.core.data.shard import DataShard
from leaffold.core.features.featurizer import Featurizer
from leaffold.core.features.linear import JOINT, fit_linear_scores
from leaffold.core.heads.base import Head, HeadFeatures, HeadFitResult
from leaffold.core.heads.entity_effects import (
    EntityEffects,
    evaluate_seen_entities,
    fit_entity_effects,
    needs_entity_effects,
)
from leaffold.core.heads.registry import get_head_learner
from leaffold.core.heads.xgboost.threads import limit_tree_threads
from leaffold.core.inspection.importance import compute_importance
from leaffold.core.inspection.report_samples import HoldoutSample, collect_holdout_sample
from leaffold.core.leaves.leaf_set import LeafSet
from leaffold.core.metrics import allreduce_metrics
from leaffold.core.metrics_schema import EntityEffectMetrics, HeadStageMetrics
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.serialization import serializable

if TYPE_CHECKING:
    from leaffold.config import Config


@serializable("stage_head_result")
@dataclass
class HeadStageResult:
    """`entity_effects` is None unless entities repeat, and `holdout_sample` is None without a holdout."""

    head: Head
    metrics: HeadStageMetrics
    entity_effects: EntityEffects | None
    holdout_sample: HoldoutSample | None


def run_head_stage(
    table: pa.Table, featurizer: Featurizer, leaves: LeafSet, config: "Config", communicator: Communicator
) -> HeadStageResult:
    """`table` holds this worker's rows from the first stage, with their generated features."""
    shard = DataShard.from_feature_table(table, featurizer.folds, featurizer.target, communicator)
    with limit_tree_threads(shard):
        return _train_and_evaluate(shard, featurizer, leaves, config)


def select_head_rows(shard: DataShard, featurizer: Featurizer) -> DataShard:
    """Drop the fold that only the text models learn from: the first block of time, or their part of a split."""
    is_usable = np.isin(shard.split_index, [*shard.folds.head_folds, shard.folds.fold_count])
    if is_usable.all() or not any(feature.cross_fitted for feature in featurizer.features):
        return shard
    return shard.take(np.flatnonzero(is_usable))


def _train_and_evaluate(
    full_shard: DataShard, featurizer: Featurizer, leaves: LeafSet, config: "Config"
) -> HeadStageResult:
    learner = get_head_learner(config)
    shard = select_head_rows(full_shard, featurizer)
    features = HeadFeatures(featurizer.encoder, featurizer.features, leaves)

    fit = learner.fit(shard, features, config)
    importance = compute_importance(fit.head, shard, featurizer)
    metrics: HeadStageMetrics = {
        "holdout": {},
        "head": config.head.kind,
        "trees": 0,
        **fit.metrics,
        "importance": importance,
    }

    holdout_sample = None
    if shard.allreduce_count(shard.in_holdout & (shard.weight > 0)):
        indices = np.flatnonzero(shard.in_holdout)
        holdout = shard.take(indices)
        metrics["holdout"] = allreduce_metrics(holdout, fit.margins[indices])
        holdout_sample = collect_holdout_sample(holdout, fit.margins[indices])
        if any(feature.from_text for feature in featurizer.features):
            baseline = _fit_without_text(full_shard, features, featurizer, config, fit)
            metrics["holdout_without_text"] = allreduce_metrics(holdout, baseline.margins[indices])
        if learner.uses_leaves(config) and leaves.blocks:
            baseline = learner.fit(shard, replace(features, leaves=replace(leaves, blocks=[])), config, fit)
            metrics["holdout_without_leaves"] = allreduce_metrics(holdout, baseline.margins[indices])

    effects = None
    if needs_entity_effects(shard.folds, config):
        effects = fit_entity_effects(shard, fit.head, fit.margins)
    if effects:
        metrics["entity_effects"] = EntityEffectMetrics(entities=len(effects.keys), prior_rows=effects.prior_rows)
        if seen_metrics := evaluate_seen_entities(shard, fit.margins, effects.prior_rows):
            metrics["holdout_seen"] = seen_metrics
    return HeadStageResult(fit.head, metrics, effects, holdout_sample)


def _fit_without_text(
    full_shard: DataShard,
    features: HeadFeatures,
    featurizer: Featurizer,
    config: "Config",
    reference_fit: HeadFitResult,
) -> HeadFitResult:
    full_shard, features = _remove_text(full_shard, features, featurizer, config)
    return get_head_learner(config).fit(select_head_rows(full_shard, featurizer), features, config, reference_fit)


def _remove_text(
    shard: DataShard, features: HeadFeatures, featurizer: Featurizer, config: "Config"
) -> tuple[DataShard, HeadFeatures]:
    """Return the inputs of a fit without text columns: the joint model is refitted on the tabular columns."""
    joint_names = features.groups.get(JOINT, [])
    features = features.drop_columns([spec.name for spec in features.features if spec.from_text])
    # Vector columns are not available at this stage, so only their separate scores represent them.
    features = replace(features, features=[replace(spec, in_joint=False) for spec in features.features])

    schema = featurizer.schema
    tabular_schema = replace(schema, roles={name: schema.roles[name] for name in schema.tabular.columns})
    joint = fit_linear_scores(shard, tabular_schema, config)
    if joint is None:
        return shard, features

    table = shard.table
    for name, scores in zip(joint_names, joint.values.astype(np.float32).T, strict=True):
        table = table.set_column(table.column_names.index(name), name, pa.array(scores, from_pandas=True))
    joint_specs = [replace(spec, name=name) for spec, name in zip(joint.features, joint_names, strict=True)]
    specs = joint_specs + features.features
    encoder = replace(features.encoder, columns=schema.tabular.columns + [spec.name for spec in specs])
    return replace(shard, table=table), HeadFeatures(encoder, specs, features.leaves)
