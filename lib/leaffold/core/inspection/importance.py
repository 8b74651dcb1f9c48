"""Feature importance of a head, as shares that sum to one."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import numpy as np
import pyarrow as pa

from leaffold.core.data.shard import DataShard
from leaffold.core.features.featurizer import Featurizer
from leaffold.core.heads.base import Head
from leaffold.core.heads.xgboost.booster_head import XGBoostHead
from leaffold.core.heads.xgboost.leaf_features import LeafFeatureHead
from leaffold.core.metrics_schema import Importance

if TYPE_CHECKING:
    import xgboost

_LEAF_FAMILY = "(leaves)"
_PERMUTATION_ROWS = 200
_MAX_PERMUTED_FEATURES = 100


def compute_importance(head: Head, shard: DataShard, featurizer: Featurizer) -> Importance:
    """Return the total gain for an XGBoost head, and permutation importance for any other.

    The per-class columns of one `FeatureSpec.family` count as one feature.
    """
    family_by_column = _get_family_by_column(featurizer)
    tree_head = head.trees if isinstance(head, LeafFeatureHead) else head
    if isinstance(tree_head, XGBoostHead):
        return Importance(method="gain", shares=normalize_shares(_sum_gains(tree_head, family_by_column)))
    changes = _compute_permutation_importance(head, shard.table.slice(0, _PERMUTATION_ROWS), family_by_column)
    return Importance(method="shuffle", shares=normalize_shares(changes))


def normalize_shares(amounts: Mapping[str, float]) -> dict[str, float]:
    """Return each positive amount as a fraction of the total, in descending order."""
    total = sum(amounts.values())
    names = sorted(amounts, key=amounts.__getitem__, reverse=True)
    return {name: float(amounts[name] / total) for name in names if amounts[name] > 0}


def load_booster(head: XGBoostHead) -> "xgboost.Booster":
    """Return the head's booster on the CPU, whichever device trained it."""
    import xgboost

    booster = xgboost.Booster(model_file=bytearray(head.booster.content))
    booster.set_param({"device": "cpu"})
    return booster


def _get_family_by_column(featurizer: Featurizer) -> dict[str, str]:
    """Return the name under which each column is reported. With one output, that is the column's name."""
    family_by_column = {name: name for name in featurizer.encoder.columns}
    if featurizer.target.has_output_per_class:
        family_by_column |= {feature.name: feature.family for feature in featurizer.features if feature.family}
    return family_by_column


def _sum_gains(head: XGBoostHead, family_by_column: dict[str, str]) -> dict[str, float]:
    gains = cast(dict[str, float], load_booster(head).get_score(importance_type="total_gain"))
    gain_by_family: dict[str, float] = defaultdict(float)
    for booster_name, gain in gains.items():
        column = head.encoder.columns[int(booster_name.removeprefix("f"))]
        gain_by_family[family_by_column.get(column, _LEAF_FAMILY)] += gain
    return gain_by_family


def _compute_permutation_importance(head: Head, table: pa.Table, family_by_column: dict[str, str]) -> dict[str, float]:
    """Return the mean absolute change in the margins when a family's values are permuted between rows.

    Empty above `_MAX_PERMUTED_FEATURES` families, where it would be too slow.
    """
    families = list(dict.fromkeys(family_by_column.values()))
    if len(families) > _MAX_PERMUTED_FEATURES or table.num_rows < 2:
        return {}
    columns = dict(zip(table.column_names, table.columns, strict=True))
    permuted = table.take(np.roll(np.arange(table.num_rows), table.num_rows // 2))
    variants = [
        pa.table(columns | {name: permuted[name] for name in family_by_column if family_by_column[name] == family})
        for family in families
    ]
    margins = head.predict_margins(pa.concat_tables([table, *variants])).reshape(len(families) + 1, -1)
    changes = np.abs(margins[1:] - margins[0]).mean(axis=1)
    return dict(zip(families, changes.tolist(), strict=True))
