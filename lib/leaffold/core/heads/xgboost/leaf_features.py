"""The xgboost head with `head.leaves`: it also reads the leaf ids as categories, or a linear score over them."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.core.data.encoder import Encoder
from leaffold.core.data.shard import DataShard
from leaffold.core.heads.base import HeadFeatures, HeadFitResult, get_seen_mask, mark_seen_rows
from leaffold.core.heads.linear import LinearHead, cross_fit_linear_head
from leaffold.core.heads.xgboost.booster_head import XGBoostHead
from leaffold.core.heads.xgboost.fitting import fit_xgboost_head
from leaffold.core.leaves.leaf_set import WITHHELD, LeafSet, get_tree_columns
from leaffold.core.metrics_schema import HeadMetrics
from leaffold.core.serialization import serializable

if TYPE_CHECKING:
    from leaffold.config import Config

_LEAF_SCORE_FAMILY = "_leaffold_leaf_score"


@serializable("leaf_fed_head", stored_names={"linear_head": "score", "leaf_columns": "added"})
@dataclass
class LeafFeatureHead:
    """`trees` also read the columns in `leaf_columns`: the margins of `linear_head` or, without one, an id per tree."""

    leaves: LeafSet
    linear_head: LinearHead | None
    leaf_columns: list[str]
    trees: XGBoostHead

    def predict_margins(self, table: pa.Table) -> np.ndarray:
        if self.linear_head:
            leaf_values = self.linear_head.predict_margins(table) - self.linear_head.preprocessor.prior
        else:
            leaf_values = self.leaves.predict_leaf_matrix(table)
        return self.trees.predict_margins(_append_columns(table, self.leaf_columns, leaf_values))


def fit_leaf_feature_head(
    shard: DataShard, features: HeadFeatures, config: "Config", reference_fit: HeadFitResult | None = None
) -> HeadFitResult:
    """See `HeadLearner.fit`. `features.leaves` must have a block."""
    leaves = features.leaves
    assert leaves
    shard = mark_seen_rows(shard, leaves)
    linear_head = None
    categories: dict[str, list[str]] = {}
    leaf_metrics = HeadMetrics()
    if config.head.leaves == "categories":
        categories = _list_leaf_categories(leaves)
        leaf_columns = list(categories)
        leaf_values = leaves.predict_leaf_matrix(shard.table, get_seen_mask(shard))
    else:
        only_leaves = HeadFeatures(Encoder([], {}), [], leaves)
        linear_head, margins, leaf_metrics["leaf_score"] = cross_fit_linear_head(shard, only_leaves, config)
        if leaves.withheld_columns:
            margins[get_seen_mask(shard)] = np.nan
        leaf_columns = shard.target.get_score_names(_LEAF_SCORE_FAMILY)
        leaf_values = margins - linear_head.preprocessor.prior

    encoder = features.encoder
    encoder = Encoder(encoder.columns + leaf_columns, encoder.categories | categories, encoder.ordinal)
    shard = replace(shard, table=_append_columns(shard.table, leaf_columns, leaf_values))
    fit = fit_xgboost_head(shard, replace(features, encoder=encoder), config, reference_fit)
    assert isinstance(fit.head, XGBoostHead)
    head = LeafFeatureHead(leaves, linear_head, leaf_columns, fit.head)
    return HeadFitResult(head, fit.margins, fit.metrics | leaf_metrics)


def _list_leaf_categories(leaves: LeafSet) -> dict[str, list[str]]:
    """Return each tree's leaf ids as strings, by the name of the tree's column."""
    names = [name for column, tree_count in leaves.tree_counts.items() for name in get_tree_columns(column, tree_count)]
    leaf_counts = np.diff(leaves.leaf_offsets)
    return {name: list(map(str, range(count))) for name, count in zip(names, leaf_counts, strict=True)}


def _append_columns(table: pa.Table, names: list[str], matrix: np.ndarray) -> pa.Table:
    """Append the columns of `matrix`, with null for a NaN score or a withheld id."""
    columns = np.ascontiguousarray(matrix.T)
    is_null = np.isnan(columns) if columns.dtype.kind == "f" else columns == WITHHELD
    arrays = [pa.array(column, mask=mask) for column, mask in zip(columns, is_null, strict=True)]
    return pa.table(table.columns + arrays, table.column_names + names)
