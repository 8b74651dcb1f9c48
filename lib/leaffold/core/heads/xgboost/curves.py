"""The fitted curve of each feature in a head of stumps."""

from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from leaffold.core.heads.base import Head
from leaffold.core.heads.xgboost.booster_head import XGBoostHead
from leaffold.errors import LeaffoldError

if TYPE_CHECKING:
    import pandas as pd

INTERCEPT = "(intercept)"


def is_additive(head: Head) -> bool:
    """Return whether `head` is a sum of stumps, without a base margin."""
    return isinstance(head, XGBoostHead) and not head.base_margin_columns and bool((head.forest.leaf_counts <= 2).all())


def compute_curves(head: Head) -> "pd.DataFrame":
    """Return a row per step of each curve. A prediction's margin is the intercept plus one `effect` per feature.

    A number's step covers low < value <= high, and a category's is named in `category`. The row with `missing` is for
    a missing or unseen value; each curve is shifted so that its effect is zero. Multiclass has an effect per class.
    """
    import pandas as pd

    if not is_additive(head):
        raise LeaffoldError("Only an additive model has curves. Fit the xgboost head with booster.max_depth=1.")
    assert isinstance(head, XGBoostHead)
    forest = head.forest
    effect_names = head.target.get_score_names("effect")
    missing_row = np.full((1, max(1, len(head.encoder.columns))), np.nan, np.float32)
    intercept = forest.predict_margins(missing_row)
    records = [(INTERCEPT, np.nan, np.nan, None, False, *intercept[0])]
    for feature_index, name in enumerate(head.encoder.columns):
        steps, step_values = _list_steps(head, feature_index)
        x = np.repeat(missing_row, len(steps), axis=0)
        x[:, feature_index] = step_values
        effects = forest.predict_margins(x) - intercept
        records += [(name, *step, False, *effect) for step, effect in zip(steps, effects, strict=True)]
        records.append((name, np.nan, np.nan, None, True, *np.zeros(len(effect_names))))
    return pd.DataFrame(records, columns=["feature", "low", "high", "category", "missing", *effect_names])


def _list_steps(head: XGBoostHead, feature_index: int) -> tuple[list[tuple[float, float, str | None]], np.ndarray]:
    """Return the (low, high, category) of each step of a feature's curve, and an encoded value within each step."""
    categories = head.encoder.categories.get(head.encoder.columns[feature_index])
    if categories is not None:
        return [(np.nan, np.nan, category) for category in categories], np.arange(len(categories), dtype=float)
    forest = head.forest
    thresholds = np.unique(forest.threshold[~forest.is_leaf & (forest.feature == feature_index)])
    intervals = pairwise([-np.inf, *thresholds, np.inf])
    return [(low, high, None) for low, high in intervals], np.r_[thresholds, np.finfo(np.float32).max]
