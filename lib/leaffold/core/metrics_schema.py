"""The schema of metrics.json and of `Model.metrics`. docs/api.md describes each key, and a test keeps them in step.

These are saved in the model, so no value may quote a training row; those belong in `inspection.report_samples`.
"""

from typing import Any, NotRequired, TypedDict


class HoldoutMetrics(TypedDict, total=False):
    """Empty if there is no holdout. `intervals` has the lower and upper bound of each metric that the task has."""

    auc: float
    log_loss: float
    accuracy: float
    rmse: float
    mae: float
    r2: float
    rows: int
    intervals: dict[str, list[float] | None]


class Regularization(TypedDict):
    C: float
    characters_factor: NotRequired[float]
    vectors_factor: NotRequired[float]
    segment_factors: NotRequired[dict[str, float]]


class RegularizationTrial(Regularization):
    loss: float


class LinearModelMetrics(Regularization):
    validation: list[RegularizationTrial]
    passes: int
    excluded_texts: NotRequired[list[str]]


class LanguageModelMetrics(TypedDict):
    name: str | None
    mode: str
    precision: str
    pooling: list[str]
    prefix: str
    max_tokens: int
    truncated: dict[str, float]


class FeatureMetrics(TypedDict, total=False):
    """What the first stage reports."""

    text_models: dict[str, LinearModelMetrics]
    joint_model: LinearModelMetrics
    vector_models: dict[str, LinearModelMetrics]
    language_model: LanguageModelMetrics


class FeatureChoice(TypedDict):
    used: bool
    loss_with: float
    loss_without: float
    why: str


class BoosterTrial(TypedDict):
    params: dict[str, Any]
    trees: int
    loss: float
    curve: list[float]


class BoosterSearch(TypedDict):
    folds: int
    trials: list[BoosterTrial]
    untried: int
    higher_is_better: bool


class LinearHeadMetrics(TypedDict):
    C: float
    validation: list[RegularizationTrial]
    validation_rows: int


class NetworkValidation(TypedDict):
    epochs: list[int]
    curves: list[list[float]]


class NetworkMetrics(TypedDict):
    device: str
    validation_rows: int
    validation: list[NetworkValidation]
    epochs: list[int]


class BlendMetrics(TypedDict):
    weights: dict[str, float]
    validation_rows: int
    losses: NotRequired[dict[str, float]]


class HeadMetrics(TypedDict, total=False):
    """What a head reports about its own training."""

    trees: int
    booster: dict[str, Any]
    head_columns: list[str]
    choices: dict[str, FeatureChoice]
    cross_validation: BoosterSearch
    leaf_score: LinearHeadMetrics
    linear: LinearHeadMetrics
    leafnet: NetworkMetrics
    boosted_leafnet: NetworkMetrics
    blend: BlendMetrics


class Importance(TypedDict):
    method: str
    shares: dict[str, float]
    joint: NotRequired[dict[str, float]]


class EntityEffectMetrics(TypedDict):
    entities: int
    prior_rows: float


class HeadStageMetrics(HeadMetrics):
    """What the last stage reports."""

    head: str
    holdout: HoldoutMetrics
    holdout_seen: NotRequired[HoldoutMetrics]
    holdout_without_text: NotRequired[HoldoutMetrics]
    holdout_without_leaves: NotRequired[HoldoutMetrics]
    importance: Importance
    entity_effects: NotRequired[EntityEffectMetrics]


class RowCounts(TypedDict):
    train: int
    holdout: int
    unlabelled: int


class FoldSummary(TypedDict):
    scheme: str
    count: int
    refit: bool


class LeafSummary(TypedDict):
    mode: str
    trees: dict[str, int]


class FitMetrics(FeatureMetrics, HeadStageMetrics):
    """The whole document. Models of 0.1.0 lack `holdout_scope` and `entity_columns`; only the file has `seconds`."""

    leaffold: str
    task: str
    classes: list[Any]
    roles: dict[str, str]
    ignored: dict[str, str]
    warnings: list[str]
    holdout_scope: NotRequired[str]
    entity_columns: NotRequired[list[str]]
    rows: RowCounts
    weight: str | None
    folds: FoldSummary
    leaves: LeafSummary
    seconds: NotRequired[dict[str, float]]
