"""For a head of stumps, what each value of each feature adds to the margin."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from leaffold.core.data.values import canonicalize
from leaffold.core.fitted_model import FittedModel
from leaffold.core.heads.xgboost.curves import INTERCEPT, compute_curves, is_additive
from leaffold.core.tasks.target import Target
from leaffold.report.charts import Bar, Figure, build_bars, build_figure, build_line_trace

if TYPE_CHECKING:
    import pandas as pd

_MAX_FEATURES = 18
_MAX_CLASSES = 5
_MAX_CATEGORIES = 12


@dataclass
class NumericCurve:
    feature: str
    figure: Figure


@dataclass
class CategoryEffects:
    """In multiclass, `class_name` is the class whose margin the bars add to."""

    feature: str
    class_name: str | None
    bars: list[Bar]


def build_feature_curves(model: FittedModel) -> list[NumericCurve | CategoryEffects]:
    """Return the features with the widest range of effects first. Empty unless the head is additive."""
    if not is_additive(model.head):
        return []
    steps = compute_curves(model.head)
    class_by_effect = _get_class_by_effect(model.target)
    steps_by_feature = steps[~steps["missing"] & (steps["feature"] != INTERCEPT)].groupby("feature", sort=False)
    effects = steps_by_feature[list(class_by_effect)]
    effect_ranges = effects.max() - effects.min()
    widest_ranges = effect_ranges.max(axis=1).nlargest(_MAX_FEATURES)
    curves: list[NumericCurve | CategoryEffects] = []
    for feature in widest_ranges.index[widest_ranges > 0]:
        feature_steps = steps_by_feature.get_group(feature)
        top_effects = effect_ranges.loc[feature].nlargest(_MAX_CLASSES).index
        if feature_steps["low"].isna().all():
            effect = top_effects[0]
            curves.append(
                CategoryEffects(feature, class_by_effect[effect], _build_category_bars(feature_steps, effect))
            )
        else:
            top_classes = {effect: class_by_effect[effect] for effect in top_effects}
            is_date = model.featurizer.schema.roles.get(feature) == "date"
            curves.append(NumericCurve(feature, _build_step_figure(feature_steps, top_classes, is_date=is_date)))
    return curves


def _get_class_by_effect(target: Target) -> dict[str, str | None]:
    """Return the class of each effect column of `compute_curves`; None if there is one output."""
    effect_names = target.get_score_names("effect")
    if not target.has_output_per_class:
        return dict.fromkeys(effect_names)
    return dict(zip(effect_names, map(canonicalize, target.classes), strict=True))


def _build_step_figure(steps: "pd.DataFrame", class_by_effect: dict[str, str | None], *, is_date: bool) -> Figure:
    thresholds = steps["high"].to_numpy()[:-1]
    padding = 0.05 * (thresholds[-1] - thresholds[0]) or 0.5
    x = np.r_[thresholds[0] - padding, thresholds, thresholds[-1] + padding]
    if is_date:
        x = x * 1000  # Plotly's date axis is in milliseconds.
    traces = [
        build_line_trace(x, np.r_[steps[effect], steps[effect].iloc[-1]], class_name, line={"shape": "hv"})
        for effect, class_name in class_by_effect.items()
    ]
    return build_figure("", "Added to the margin", traces, x_axis={"type": "date" if is_date else "linear"})


def _build_category_bars(steps: "pd.DataFrame", effect: str) -> list[Bar]:
    top_steps = steps.loc[steps[effect].abs().nlargest(_MAX_CATEGORIES).index].sort_values(effect, ascending=False)
    return build_bars(zip(top_steps["category"], top_steps[effect], strict=True), "{:+.3g}")
