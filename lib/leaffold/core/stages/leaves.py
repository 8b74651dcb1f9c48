"""The second stage: which rows and columns the leaf ensembles learn from.

Every row has a sample key: its time, or else a hash that its group or entity shares. The leaf training set, which the
docs call part A, is the training rows with the lowest keys.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.config.leaves import LeavesConfig
from leaffold.core.data import hashing, values
from leaffold.core.data.folds import Folds
from leaffold.core.data.shard import ENTITY_KEY, FEATURES_KEY, SAMPLE_KEY, WEIGHT, DataShard
from leaffold.core.features.base import get_score_family
from leaffold.core.features.featurizer import Featurizer
from leaffold.core.features.linear import JOINT
from leaffold.core.heads.registry import head_uses_leaves
from leaffold.core.leaves.leaf_set import NO_BOUNDARY, LeafSet, get_leaf_column
from leaffold.core.leaves.seen_rows import build_seen_rows
from leaffold.core.tasks.target import Target
from leaffold.core.trees import ExternalEnsemble, fit_blocks, validate_blocks
from leaffold.errors import LeaffoldError

if TYPE_CHECKING:
    from leaffold.config import Config

# Even in sample, a head that learns from leaves needs rows that the ensembles did not see, to validate on.
_VALIDATION_FRACTION = 0.2
_SAMPLE_KEY_SEED = 1 << 33


@dataclass(frozen=True)
class LeafSamplePlan:
    """The ensembles learn from the `row_count` training rows with the lowest sample keys, from `first_fold` on."""

    row_count: int
    first_fold: int


def validate_leaves(
    config: "Config",
    roles: dict[str, str],
    passthrough_columns: list[str],
    target: Target,
    external_models: Mapping[str, ExternalEnsemble],
) -> None:
    """Raise, before any training, if a block names an unknown column or its output would clash with an input."""
    model_names = [name for name, role in roles.items() if role == "text"]
    if config.text_model.joint:
        model_names.append(JOINT)
    if config.language_model.mode in ("frozen", "finetune"):
        model_names += [f"{name}_lm" for name in config.language_model.select_text_columns(roles)]
        model_names += [name for name, role in roles.items() if role == "vector"]
    features = [name for name, role in roles.items() if role in ("numeric", "date", "categorical")]
    features += [name for model_name in model_names for name in target.get_score_names(get_score_family(model_name))]
    other_columns = [name for name in passthrough_columns if name != config.label]
    validate_blocks(config.leaves, features, other_columns, external_models=external_models)
    if config.leaves.output == "columns" or config.head.leaves == "categories":
        block_columns = {get_leaf_column(spec.name).lower() for spec in config.leaves.expand_specs()}
        for name in passthrough_columns:
            prefix, _, suffix = name.lower().rpartition("_")
            if prefix in block_columns and suffix.isdigit():
                raise LeaffoldError(f"The table has a column named {name!r}, as a tree's leaf ids are. Rename it.")


def compute_sample_keys(shard: DataShard) -> np.ndarray:
    """Return each row's time, or else a number in [0, 1) that its group or entity shares."""
    folds = shard.folds
    if folds.time:
        return values.to_float64(shard.table[folds.time], folds.time)
    assert folds.entities
    keys = shard.group_hash
    if not folds.group and not (folds.entities.too_few_feature_vectors and folds.entities.id_column):
        # `SeenRows` matches a row's duplicates too, so they must all be on one side.
        is_kept_together = folds.entities.is_kept_together(shard.get_keys(ENTITY_KEY))
        keys = np.where(is_kept_together, keys, shard.get_keys(FEATURES_KEY))
    return hashing.to_uniform(keys, _SAMPLE_KEY_SEED)


def resolve_leaf_mode(config: "Config") -> str:
    """Trees gain nothing from leaves that saw their rows. Over the other heads together, hybrid measured best."""
    if config.leaves.mode:
        return config.leaves.mode
    return "hybrid" if head_uses_leaves(config) and config.head.leaves == "none" else "held_out"


def plan_leaf_sample(training_row_count: int, folds: Folds, config: "Config") -> LeafSamplePlan:
    fraction = config.leaves.split
    if resolve_leaf_mode(config) == "in_sample":
        fraction = 1 - _VALIDATION_FRACTION if head_uses_leaves(config) else 1
    uncapped_count = max(1, round(training_row_count * fraction))
    row_count = min(config.leaves.sample, uncapped_count)
    # The first block of time has no text scores, and could fill the whole of a capped sample.
    can_skip_first_fold = folds.fold_count > 2 and row_count + training_row_count / folds.fold_count <= uncapped_count
    return LeafSamplePlan(row_count, first_fold=1 if folds.time and can_skip_first_fold else 0)


def fit_leaf_set(
    sample: pa.Table,
    row_count: int,
    featurizer: Featurizer,
    config: "Config",
    external_models: Mapping[str, ExternalEnsemble],
    threads: int,
) -> LeafSet:
    """Fit the blocks of `config.leaves`. `external_models` has those that the user trained, by block name.

    `sample` has the planned `row_count` rows in the order of their sample keys, and the next row if there is one.
    """
    sample_keys = sample[SAMPLE_KEY].to_numpy()
    if len(sample_keys) > row_count:
        # A group, or a moment in time, stays whole, unless the first one alone exceeds `row_count`.
        whole_group_row_count = int(np.searchsorted(sample_keys, sample_keys[row_count]))
        sample = sample.slice(0, whole_group_row_count or row_count)
    target = featurizer.target
    y = target.encode(sample[target.column])
    weight = sample[WEIGHT].to_numpy() if config.weight else None
    leaves_config = _set_default_columns(config.leaves, featurizer)
    blocks = fit_blocks(
        leaves_config, sample, featurizer.encoder, target, y, weight, threads, external_models=external_models
    )
    external_blocks = [spec.name for spec in leaves_config.expand_specs() if spec.model]
    if len(external_blocks) == len(blocks):
        sample = sample.slice(0, 0)
    assert featurizer.folds.entities
    return LeafSet(
        blocks=blocks,
        mode=resolve_leaf_mode(config),
        boundary=float(sample_keys[sample.num_rows - 1]) if sample.num_rows else NO_BOUNDARY,
        output=leaves_config.output,
        external_blocks=external_blocks,
        seen_rows=build_seen_rows(sample, featurizer.folds.entities),
    )


def _set_default_columns(leaves_config: LeavesConfig, featurizer: Featurizer) -> LeavesConfig:
    """Give a block without `columns` all features but the out-of-fold ones that read categories and numbers.

    A category's out-of-fold mean is its total less the row's own fold. Trees that split on both the category and that
    mean recover the fold's labels, also of rows that they did not see.
    """
    excluded = {feature.name for feature in featurizer.features if feature.cross_fitted and feature.group}
    default = {"columns": [name for name in featurizer.encoder.columns if name not in excluded]}
    blocks = [
        block if block.model or block.columns else block.model_copy(update=default) for block in leaves_config.blocks
    ]
    return leaves_config.model_copy(update={"blocks": blocks})
