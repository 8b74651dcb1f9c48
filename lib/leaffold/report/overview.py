"""The sections that need only metrics.json: holdout metrics, feature choices, roles, row counts and durations."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import cast

from leaffold.core.data.folds import HOLDOUT_SCOPES
from leaffold.core.fitted_model import FittedModel
from leaffold.core.metrics_schema import FeatureChoice, FitMetrics, HoldoutMetrics
from leaffold.core.tasks.target import Target
from leaffold.report.charts import Bar, build_bars
from leaffold.report.rendering import format_number

_MAX_ENTITY_COLUMNS = 5
_METRIC_TITLES = {
    "auc": "AUC",
    "log_loss": "Log loss",
    "accuracy": "Accuracy",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}
_CHOICE_TITLES = {
    "start_from_joint": "Starting from the joint model",
    "joint": "The joint model's score",
    "any_joint": "Any part of the joint model",
    "joint_parts": "The joint model's text and tabular parts",
    "label_bands": "Scores for bands of the label",
    "encodings": "Category means and frequencies",
    "lengths": "Text lengths",
    "dates": "Parts of dates",
    "entity_statistics": "Row counts and label means of entities",
}
_STAGE_TITLES = {
    "read": "Reading",
    "text": "Text scores",
    "leaves_fit": "Leaf ensembles",
    "leaves_emit": "Feature table",
}
_SCHEME_DESCRIPTIONS = {"kfold": "folds", "time": "blocks of time", "split": "folds, after the text models' own part"}


@dataclass
class Heading:
    facts: list[str]
    warnings: list[str]


@dataclass
class MetricCard:
    title: str
    value_text: str
    caption: str


@dataclass
class EntityComparison:
    """`new_scores` and `seen_scores` are in the order of `metric_titles`."""

    entity_columns: list[str]
    metric_titles: list[str]
    new_row_count: int
    new_scores: list[float]
    seen_row_count: int
    seen_scores: list[float]


@dataclass
class Ablation:
    """The holdout metrics of a head fitted without `component`, and the full model's metrics minus those."""

    component: str
    scores: list[float]
    changes: list[float]


@dataclass
class Ablations:
    metric_titles: list[str]
    model_scores: list[float]
    baselines: list[Ablation]
    has_unused_leaves: bool


@dataclass
class Choice:
    """Whether validation kept an optional input. `reason` is set only if the two losses do not explain that."""

    title: str
    loss_texts: list[str]
    is_used: bool
    reason: str | None


@dataclass
class Column:
    name: str
    ignore_reason: str | None


@dataclass
class RowSummary:
    training_count: int
    holdout_count: int
    unlabelled_count: int
    fold_count: int
    scheme_description: str
    is_refitted: bool


@dataclass
class StageTimes:
    total_seconds: float
    bars: list[Bar]


def build_heading(model: FittedModel) -> Heading:
    metrics = model.metrics
    facts = [_describe_task(model.target)]
    if row_counts := metrics.get("rows"):
        facts.append(f"{row_counts['train'] + row_counts['holdout']:,} rows")
    if "head" in metrics:
        facts.append(f"{metrics['head']} head")
    if round_count := metrics.get("trees"):
        facts.append("1 boosting round" if round_count == 1 else f"{round_count:,} boosting rounds")
    if "leaffold" in metrics:
        facts.append(f"leaffold {metrics['leaffold']}")
    return Heading(facts, metrics.get("warnings", []))


def build_metric_cards(metrics: FitMetrics) -> list[MetricCard]:
    """Return a card per holdout metric and one for the row count. Empty if there is no holdout."""
    if not (holdout := metrics.get("holdout")):
        return []
    cards = []
    for name, interval in holdout["intervals"].items():
        caption = "95% interval: " + " to ".join(map(format_number, interval)) if interval else ""
        cards.append(MetricCard(_METRIC_TITLES.get(name, name), format_number(_get_score(holdout, name)), caption))
    scope = HOLDOUT_SCOPES.get(metrics.get("holdout_scope", ""), "set aside before any fitting")
    return [*cards, MetricCard("Rows", f"{holdout['rows']:,}", scope.capitalize())]


def compare_seen_entities(metrics: FitMetrics) -> EntityComparison | None:
    if not (seen := metrics.get("holdout_seen")):
        return None
    holdout = metrics["holdout"]
    names = [name for name in holdout["intervals"] if name in seen]
    return EntityComparison(
        entity_columns=metrics["entity_columns"][:_MAX_ENTITY_COLUMNS],
        metric_titles=_get_metric_titles(names),
        new_row_count=holdout["rows"],
        new_scores=[_get_score(holdout, name) for name in names],
        seen_row_count=seen["rows"],
        seen_scores=[_get_score(seen, name) for name in names],
    )


def build_ablations(metrics: FitMetrics) -> Ablations | None:
    if not (holdout := metrics.get("holdout")):
        return None
    names = list(holdout["intervals"])
    baselines = {"text": metrics.get("holdout_without_text"), "leaves": metrics.get("holdout_without_leaves")}
    ablations = [
        Ablation(
            component,
            scores=[_get_score(baseline, name) for name in names],
            changes=[_get_score(holdout, name) - _get_score(baseline, name) for name in names],
        )
        for component, baseline in baselines.items()
        if baseline
    ]
    return Ablations(
        metric_titles=_get_metric_titles(names),
        model_scores=[_get_score(holdout, name) for name in names],
        baselines=ablations,
        has_unused_leaves=bool(metrics["leaves"]["trees"]) and not baselines["leaves"],
    )


def build_choices(metrics: FitMetrics) -> list[Choice]:
    search = metrics.get("cross_validation")
    higher_is_better = bool(search and search.get("higher_is_better"))
    choices = []
    for name, choice in metrics.get("choices", {}).items():
        losses = [choice.get("loss_with"), choice.get("loss_without")]
        loss_texts = ["" if loss is None else format_number(loss) for loss in losses]
        is_self_evident = (
            all(loss_texts) and _is_better_with(choice, higher_is_better=higher_is_better) == choice["used"]
        )
        reason = None if is_self_evident else choice.get("why")
        choices.append(Choice(_get_title(name, _CHOICE_TITLES), loss_texts, is_used=choice["used"], reason=reason))
    return choices


def group_columns_by_role(metrics: FitMetrics) -> dict[str, list[Column]]:
    ignore_reasons = metrics.get("ignored", {})
    columns_by_role: dict[str, list[Column]] = {}
    for name, role in metrics.get("roles", {}).items():
        columns_by_role.setdefault(role, []).append(Column(name, ignore_reasons.get(name)))
    return columns_by_role


def build_row_summary(metrics: FitMetrics) -> RowSummary:
    folds = metrics["folds"]
    return RowSummary(
        training_count=metrics["rows"]["train"],
        holdout_count=metrics["rows"]["holdout"],
        unlabelled_count=metrics["rows"]["unlabelled"],
        fold_count=folds["count"],
        scheme_description=_SCHEME_DESCRIPTIONS.get(folds["scheme"], "folds"),
        is_refitted=folds["refit"] and bool(metrics["holdout"]),
    )


def build_stage_times(seconds: dict[str, float]) -> StageTimes | None:
    if not seconds:
        return None
    durations = [(_get_title(stage, _STAGE_TITLES), duration) for stage, duration in seconds.items()]
    return StageTimes(sum(seconds.values()), build_bars(durations, "{:,.1f} s"))


def _describe_task(target: Target) -> str:
    if not target.task.is_classification:
        return "Regression"
    return f"{len(target.classes):,} classes" if target.has_output_per_class else "Binary classification"


def _is_better_with(choice: FeatureChoice, *, higher_is_better: bool) -> bool:
    if higher_is_better:
        return choice["loss_with"] > choice["loss_without"]
    return choice["loss_with"] < choice["loss_without"]


def _get_score(holdout: HoldoutMetrics, metric_name: str) -> float:
    # The task names its metrics, and a TypedDict can be indexed only by a literal.
    return cast(Mapping[str, float], holdout)[metric_name]


def _get_metric_titles(names: Iterable[str]) -> list[str]:
    return [_METRIC_TITLES.get(name, name) for name in names]


def _get_title(name: str, titles: Mapping[str, str]) -> str:
    return titles.get(name, name.replace("_", " ").capitalize())
