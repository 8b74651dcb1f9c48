"""What the model has learnt: its feature importance, word weights and leaf rules."""

from dataclasses import dataclass, replace

import numpy as np

from leaffold.core.features.linear import JOINT
from leaffold.core.fitted_model import FittedModel
from leaffold.core.heads.xgboost.booster_head import XGBoostHead
from leaffold.core.inspection.report_samples import TextSamples
from leaffold.core.inspection.words import TopWords
from leaffold.core.tasks.target import Target
from leaffold.core.trees import LeafBlock, Rule
from leaffold.report.charts import Bar, build_bars

_MAX_FEATURES = 15
# The joint model gets a panel if the head starts from it, or gives its columns more than this share of the importance.
_JOINT_SHARE_THRESHOLD = 0.1
_MAX_RULES = 8
_MAX_CANDIDATE_LEAVES = 40
_MAX_CONDITION_CHARACTERS = 160


@dataclass
class FeatureImportance:
    """`method` is "gain" or "shuffle". An empty list of bars gets no panel."""

    method: str
    head_bars: list[Bar]
    joint_bars: list[Bar]
    starts_from_joint: bool


@dataclass
class WordChart:
    """The word weights of a text model with one output."""

    column: str
    positive_bars: list[Bar]
    negative_bars: list[Bar]


@dataclass
class WordTable:
    """The word weights of a text model with an output per class."""

    column: str
    words_by_class: list[tuple[object, TopWords]]


@dataclass
class LeafRule:
    """`conditions` are those of `rule`, rounded and truncated for display. A higher `priority` is listed earlier."""

    block_name: str
    tree: int
    leaf: int
    rule: Rule
    conditions: list[str]
    priority: float


def build_importance(model: FittedModel) -> FeatureImportance | None:
    if not (importance := model.metrics.get("importance")):
        return None
    starts_from_joint = isinstance(model.head, XGBoostHead) and bool(model.head.base_margin_columns)
    joint_share = sum(share for name, share in importance["shares"].items() if name.startswith(JOINT))
    shows_joint = starts_from_joint or joint_share > _JOINT_SHARE_THRESHOLD
    return FeatureImportance(
        method=importance["method"],
        head_bars=_build_share_bars(importance["shares"]),
        joint_bars=_build_share_bars(importance.get("joint", {})) if shows_joint else [],
        starts_from_joint=starts_from_joint,
    )


def build_word_charts(target: Target, samples: TextSamples) -> list[WordChart]:
    """Return a chart per text column that has a nonzero weight. Empty in multiclass."""
    if target.has_output_per_class:
        return []
    charts = []
    for column, (words,) in samples.words.items():
        max_magnitude = max((abs(weight) for _, weight in [*words["up"], *words["down"]]), default=0)
        if max_magnitude:
            weight_format = _select_weight_format(max_magnitude)
            positive_bars = build_bars(words["up"], weight_format, max_magnitude)
            negative_bars = build_bars(words["down"], weight_format, max_magnitude)
            charts.append(WordChart(column, positive_bars, negative_bars))
    return charts


def build_word_tables(target: Target, samples: TextSamples) -> list[WordTable]:
    """Return a table per text column. Empty except in multiclass."""
    if not target.has_output_per_class:
        return []
    return [WordTable(column, list(zip(target.classes, words, strict=True))) for column, words in samples.words.items()]


def select_leaf_rules(model: FittedModel) -> list[LeafRule]:
    """Return the leaves, of all blocks, whose labels differ most from the overall mean."""
    never_missing = {feature.name for feature in model.featurizer.features if feature.cross_fitted or feature.from_text}
    candidates = [
        candidate for block in model.leaves.blocks for candidate in _find_top_leaves(block, model.target, never_missing)
    ]
    # Different trees often select the same rows by different conditions.
    distinct_rules: dict[tuple[int, float], LeafRule] = {}
    for candidate in sorted(candidates, key=lambda candidate: -candidate.priority):
        distinct_rules.setdefault((candidate.rule.rows, candidate.rule.label_mean), candidate)
    return list(distinct_rules.values())[:_MAX_RULES]


def _build_share_bars(shares: dict[str, float]) -> list[Bar]:
    pairs = list(shares.items())
    remainder = pairs[_MAX_FEATURES:]
    if len(remainder) > 1:
        pairs[_MAX_FEATURES:] = [(f"{len(remainder):,} others", sum(share for _, share in remainder))]
    return build_bars(pairs, "{:.1%}")


def _select_weight_format(max_magnitude: float) -> str:
    if max_magnitude >= 100:
        return "{:+,.0f}"
    return "{:+.2f}" if max_magnitude > 0.1 else "{:+.2g}"


def _find_top_leaves(block: LeafBlock, target: Target, never_missing: set[str]) -> list[LeafRule]:
    """Return the strongest leaf for each set of columns and each group: a class, or one side of the overall mean."""
    labels = block.labels
    means = np.nan_to_num(labels.means)
    if target.has_output_per_class:
        overall_mean = 1 / target.output_count
        groups = labels.codes
    else:
        overall_mean = means @ labels.row_counts / max(1, labels.row_counts.sum())
        groups = means > overall_mean
    strengths = np.abs(means - overall_mean) * np.sqrt(labels.row_counts)
    tree_ends = np.cumsum(block.leaf_counts)
    candidate_count = max(1, _MAX_CANDIDATE_LEAVES // target.output_count)
    top_leaves = []
    for group in np.unique(groups[strengths > 0]):
        indices = np.flatnonzero((groups == group) & (strengths > 0))
        column_sets: set[frozenset[str]] = set()
        for index in indices[np.argsort(-strengths[indices], kind="stable")][:candidate_count]:
            tree = int(tree_ends.searchsorted(index, side="right"))
            leaf = int(index - tree_ends[tree] + block.leaf_counts[tree])
            rule = block.get_rule(tree, leaf)
            columns = frozenset(condition.column for condition in rule.conditions)
            if columns and columns not in column_sets:
                # Subtracting the rank interleaves the groups: each one's first leaf precedes any second leaf.
                priority = strengths[index] / strengths.max() - len(column_sets)
                top_leaves.append(
                    LeafRule(block.name, tree, leaf, rule, _format_conditions(rule, never_missing), priority)
                )
                column_sets.add(columns)
    return top_leaves


def _format_conditions(rule: Rule, never_missing: set[str]) -> list[str]:
    """Round the thresholds, and omit "or is missing" for the columns in `never_missing`."""
    texts = []
    for condition in rule.conditions:
        if condition.tests:
            tests = tuple((operator, _round_operand(operand)) for operator, operand in condition.tests)
            extra_values = () if condition.column in never_missing else condition.extra_values
            condition = replace(condition, tests=tests, extra_values=extra_values)
        text = str(condition)
        texts.append(text if len(text) <= _MAX_CONDITION_CHARACTERS else text[:_MAX_CONDITION_CHARACTERS] + "…")
    return texts


def _round_operand(operand: object) -> object:
    if not isinstance(operand, float):
        return operand
    return round(operand, 3) if abs(operand) >= 0.1 else float(f"{operand:.3g}")
