"""Profiles the table before any heavy work: the columns' roles, the task, the size, and what rules a fit out."""

import hashlib
from collections import Counter
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from leaffold.config import Config
from leaffold.core.data import values
from leaffold.core.data.roles import InferredRole
from leaffold.core.data.schema import get_feature_roles
from leaffold.core.data.shard import FOLD, INTERNAL_COLUMNS, SEEN_BY_LEAVES, SPLIT
from leaffold.core.fitted_model import PREDICTION, PROBABILITY, validate_columns
from leaffold.core.heads.registry import validate_head
from leaffold.core.leaves.leaf_set import get_leaf_column
from leaffold.core.stages.leaves import validate_leaves
from leaffold.core.tasks import inference
from leaffold.core.tasks.target import Target
from leaffold.core.trees import get_external_columns
from leaffold.errors import LeaffoldError, suggest_name
from leaffold.io.external_models import load_external_models
from leaffold.io.limits import MAX_COLUMNS
from leaffold.pipeline.column_roles import infer_roles
from leaffold.pipeline.label_statistics import LabelStatistics, compute_label_statistics, confirm_roles
from leaffold.pipeline.runner import TableSummary
from leaffold.spark.names import quote_column

# Spark takes minutes to plan the profile of thousands of columns, so above this width the limit is checked first.
_WIDE_TABLE_COLUMNS = 1000
_ROLE_ORDER = ["id", "label", "group", "time", "weight", "text", "vector", "numeric", "date", "categorical", "ignore"]


@dataclass
class TableProfile(TableSummary):
    """`table` holds the labelled rows and the columns in use. `digest` changes whenever those do.

    `passthrough_columns` are the input columns that the first stage returns.
    """

    table: DataFrame
    text_bytes: int
    digest: str
    passthrough_columns: list[str]


def profile_table(df: DataFrame, config: Config) -> TableProfile:
    """Profile `df` in two passes: a sample, if any role must be inferred, and an aggregation by label."""
    label = config.label
    given_roles = dict(config.given_roles)
    _validate_names(df.columns, given_roles)
    external_models = load_external_models(config.leaves)
    # These are read even if their role is "ignore".
    required = {config.group, config.time, config.weight, *get_external_columns(external_models)}
    names = [name for name in df.columns if given_roles.get(name) != "ignore" or name in required]
    _validate_width(len(names))
    if len(names) > _WIDE_TABLE_COLUMNS:
        _validate_width(len(names) + _count_text_scores(df, names, config), " with its text scores")
    df = df.select(*(_normalize_label(df, config) if name == label else quote_column(name) for name in names))
    is_labelled = quote_column(label).isNotNull()

    selected_roles = {name: given_roles[name] for name in names if name in given_roles}
    inferred, label_sample = infer_roles(df.where(is_labelled), selected_roles, label)
    inferred = {name: InferredRole(role) for name, role in given_roles.items()} | inferred
    sampled_labels = [] if label_sample is None else label_sample.unique().to_pylist()
    target, statistics = _infer_target(df, config, sampled_labels, inferred, required)
    labelled = [group for group in statistics if group.label is not None]
    row_count = sum(group.row_count for group in labelled)
    total_row_count = sum(group.row_count for group in statistics)

    inferred = confirm_roles(inferred, labelled)
    # This order makes the result independent of the table's column order.
    ordered_names = sorted(inferred, key=lambda name: (_ROLE_ORDER.index(inferred[name].role), name))
    roles = {name: inferred[name].role for name in ordered_names}
    df = df.select(*(quote_column(name) for name, role in roles.items() if role != "ignore" or name in required))
    checksum = sum(group.hash_sum for group in statistics), total_row_count
    profile = TableProfile(
        table=df.where(is_labelled),
        passthrough_columns=[name for name in df.columns if roles[name] not in ("text", "vector")],
        roles=roles,
        ignored={name: reason for name in roles if (reason := inferred[name].reason)},
        target=target,
        row_count=row_count,
        unlabelled_count=total_row_count - row_count,
        text_bytes=sum(group.text_bytes for group in labelled),
        digest=hashlib.sha256(f"{df.dtypes}{checksum}".encode()).hexdigest(),
    )
    _validate_columns(profile, config)
    validate_leaves(config, roles, profile.passthrough_columns, target, external_models)
    validate_head(config, target)
    return profile


def _infer_target(
    df: DataFrame,
    config: Config,
    sampled_labels: list[object],
    roles: dict[str, InferredRole],
    required: set[str | None],
) -> tuple[Target, list[LabelStatistics]]:
    """Return the target, and statistics per class. A numeric target has one group for all labelled rows."""
    label = config.label
    task = config.task
    if task is None and inference.is_quantity(label, sampled_labels):
        task = "regression"
    if not inference.has_numeric_label(task):
        inference.validate_class_count(label, sampled_labels)
    true_if_labelled = F.when(quote_column(label).isNotNull(), True)
    key = true_if_labelled if inference.has_numeric_label(task) else quote_column(label)
    statistics = compute_label_statistics(df, key, roles, required)
    labelled = [group for group in statistics if group.label is not None]
    if not labelled:
        raise LeaffoldError(f"No row has a value for the label {label!r}." if statistics else "The table has no rows.")
    row_count = sum(group.row_count for group in labelled)
    target = inference.infer_target(label, task, [group.label for group in labelled], row_count)
    if len(labelled) > inference.MAX_CLASSES:
        # The label is a quantity after all, and the groups were truncated.
        statistics = compute_label_statistics(df, true_if_labelled, roles, required)
    return target, statistics


def _normalize_label(df: DataFrame, config: Config) -> Column:
    """Return the label as a number, a boolean or a string, and null wherever it is missing."""
    name = config.label
    label = quote_column(name)
    dtype = df.schema[name].dataType
    if not isinstance(dtype, T.AtomicType | T.NullType) or isinstance(dtype, T.BinaryType):
        raise LeaffoldError(f"The label {name!r} must hold numbers, strings or booleans, not {dtype.simpleString()}.")
    if isinstance(dtype, T.FloatType | T.DoubleType):
        return F.when(~F.isnan(label), label).alias(name)
    if isinstance(dtype, T.NumericType | T.BooleanType):
        return label
    missing_values = values.MISSING_NUMBERS if inference.has_numeric_label(config.task) else [""]
    is_missing = F.lower(F.trim(label.cast("string"))).isin(missing_values)
    return F.when(~is_missing, label.cast("string")).alias(name)


def _count_text_scores(df: DataFrame, names: list[str], config: Config) -> int:
    """Return the number of text score columns, from the label and the string columns among `names` alone."""
    given_roles = dict(config.given_roles)
    dtypes = dict(df.dtypes)
    candidates = [name for name in names if name not in given_roles and dtypes[name] in ("string", "array<string>")]
    text_count = list(given_roles.values()).count("text")
    if not candidates and not text_count:
        return 0
    label = quote_column(config.label)
    df = df.select(_normalize_label(df, config), *map(quote_column, candidates)).where(label.isNotNull())
    counts = df.select(label.alias("label")).groupBy("label").count().limit(inference.MAX_CLASSES + 1).collect()
    if not counts:
        return 0
    labels = [row["label"] for row in counts]
    target = inference.infer_target(config.label, config.task, labels, sum(row["count"] for row in counts))
    if len(names) + (text_count + len(candidates)) * target.output_count > MAX_COLUMNS:
        inferred, _ = infer_roles(df, {config.label: "label"}, config.label)
        text_count += sum(column.role == "text" for column in inferred.values())
    return text_count * target.output_count


def _validate_names(columns: list[str], given_roles: dict[str, str]) -> None:
    problems = [
        f"The table has no column {name!r} ({role}).{suggest_name(name, columns)}"
        for name, role in given_roles.items()
        if name not in columns
    ]
    if problems:
        raise LeaffoldError(" ".join(problems))
    if duplicates := [name for name, count in Counter(name.lower() for name in columns).items() if count > 1]:
        raise LeaffoldError(
            f"The table has more than one column named {duplicates[0]!r}; Spark does not tell case apart."
        )


def _validate_width(column_count: int, qualifier: str = "") -> None:
    if column_count > MAX_COLUMNS:
        raise LeaffoldError(
            f"The table has {column_count:,} columns{qualifier}, and the limit is {MAX_COLUMNS:,}. "
            "List some under ignore, or pack numbers into one array column."
        )


def _validate_columns(profile: TableProfile, config: Config) -> None:
    target = profile.target
    feature_roles = get_feature_roles(profile.roles)
    if not feature_roles:
        reasons = [f"{name!r}: {profile.ignored.get(name, role)}" for name, role in profile.roles.items()]
        raise LeaffoldError(
            f"No column is left to learn from ({'; '.join(reasons[:8])}). List some under text, numeric or categorical."
        )
    texts = [name for name, role in feature_roles.items() if role == "text"]
    scores = [score for name in texts for score in target.get_score_names(f"{name}_score")]
    _validate_width(len(profile.table.columns) + len(scores), " with its text scores")
    leaves = [get_leaf_column(spec.name) for spec in config.leaves.expand_specs()]
    validate_columns(profile.table.columns, [], [FOLD, SPLIT, SEEN_BY_LEAVES, *INTERNAL_COLUMNS, *scores, *leaves])
    # A model that reads a column of such a name could never return its predictions.
    validate_columns(feature_roles, [], [PREDICTION, PROBABILITY] if target.classes else [PREDICTION])
