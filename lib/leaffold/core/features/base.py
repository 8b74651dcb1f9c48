"""The interface of a feature generator: a fitted object that derives numeric columns from a table's columns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
import pyarrow as pa

from leaffold.core.data.schema import Schema
from leaffold.core.data.shard import DataShard
from leaffold.core.metrics_schema import FeatureMetrics
from leaffold.core.serialization import serializable
from leaffold.core.tasks.target import Target

if TYPE_CHECKING:
    from leaffold.config import Config


@serializable("derived")
@dataclass(kw_only=True)
class FeatureSpec:
    """One generated column.

    Attributes:
        name: The column's name. The featurizer appends underscores if the table has one of that name.
        sources: The input columns that it is computed from.
        kind: "score" for a model's prediction of the label, in a column per output; "component" for a coordinate of
            a vector; otherwise "value".
        family: The name that the per-class columns of one feature share. Empty for a column that stands alone.
        group: Validation decides whether a group enters the head. A column without one always does.
        from_text: Whether it would be absent from a fit without text columns.
        cross_fitted: Whether it depends on labels, and so on the fold.
        in_joint: Whether the joint model also reads its input.
    """

    name: str
    sources: list[str] = field(default_factory=list)
    kind: Literal["score", "component", "value"] = "value"
    family: str = ""
    group: str | None = None
    from_text: bool = False
    cross_fitted: bool = True
    in_joint: bool = False


class FeatureGenerator(Protocol):
    """Implementations are `serializable` dataclasses, since they are saved in the model."""

    def transform(self, table: pa.Table, models: np.ndarray, target: Target) -> np.ndarray:
        """Return [rows, features]. `models` has each row's cross-fitted model; a negative index must give NaN.

        A generator whose features are not `cross_fitted` ignores `models`.
        """


@dataclass
class GeneratedFeatures:
    """A fitted generator, its out-of-fold [rows, features] `values` for this worker, and its part of metrics.json."""

    generator: FeatureGenerator
    features: list[FeatureSpec]
    values: np.ndarray
    metrics: FeatureMetrics = field(default_factory=FeatureMetrics)


class FitFeatureGenerator(Protocol):
    def __call__(self, shard: DataShard, schema: Schema, config: "Config", /) -> GeneratedFeatures | None:
        """Fit on every worker at once, with the same result on each. Return None if there is nothing to generate."""


def get_score_family(model_name: str) -> str:
    return f"{model_name}_score"


def describe_scores(
    model_name: str, sources: list[str], target: Target, *, from_text: bool, in_joint: bool, group: str | None = None
) -> list[FeatureSpec]:
    """Return the columns of a cross-fitted model that predicts the label."""
    family = get_score_family(model_name)
    return [
        FeatureSpec(
            name=name, sources=sources, kind="score", family=family, group=group, from_text=from_text, in_joint=in_joint
        )
        for name in target.get_score_names(family)
    ]
