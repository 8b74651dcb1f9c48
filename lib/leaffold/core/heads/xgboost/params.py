"""The `booster` parameters: their defaults, their conversion for XGBoost, and their validation."""

import json
import re
import warnings
from collections.abc import Callable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from leaffold.core.data.shard import DataShard
from leaffold.core.tasks.target import Target
from leaffold.errors import LeaffoldError, get_first_line, suggest_name

if TYPE_CHECKING:
    from leaffold.config import Config

# XGBoost parameters by name. Constraints refer to columns by name until `to_positional_params`.
type BoosterParams = dict[str, Any]

# The objectives that restrict a numeric label: the rule as text, and the predicate of a valid value.
_LABEL_DOMAINS: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    **dict.fromkeys(["count:poisson", "reg:tweedie"], ("0 or greater", lambda y: y >= 0)),
    **dict.fromkeys(
        ["reg:logistic", "binary:logistic", "binary:logitraw"], ("between 0 and 1", lambda y: (y >= 0) & (y <= 1))
    ),
    "reg:gamma": ("greater than 0", lambda y: y > 0),
    "reg:squaredlogerror": ("greater than -1", lambda y: y > -1),
}


def get_default_params(shard: DataShard) -> BoosterParams:
    """Return a low learning rate and subsampled trees. This is a collective call.

    More rows support deeper trees, and need a higher learning rate to keep the training time down.
    """
    target = shard.target
    row_count = shard.allreduce_count(~shard.in_holdout)
    # XGBoost measures a leaf by its sum of Hessians, to which a rare class adds little.
    hessian_sum = float(row_count)
    if target.task.is_classification:
        frequencies = shard.allreduce_mean(target.to_expected_scores(shard.y), ~shard.in_holdout)
        hessian_sum *= float(np.median(frequencies * (1 - frequencies)))
    learning_rate = 0.03 * (row_count * target.output_count / 30_000) ** 0.5
    return {
        "max_depth": int(np.clip(np.log2(max(row_count, 1)) - 8.5, 3, 9)),
        "learning_rate": round(float(np.clip(learning_rate, 0.03, 0.12)), 3),
        "max_bin": 128 if row_count < 100_000 else 256,
        "subsample": 0.8,
        "colsample_bynode": 0.5,
        "min_child_weight": round(min(20, hessian_sum / 200), 2),
        "reg_lambda": round(float(np.clip(hessian_sum / 100, 1, 30)), 1),
        # Partitioning a category's values into two sets overfits if most values have few rows.
        "max_cat_to_onehot": 256,
    }


def to_positional_params(params: BoosterParams, columns: Sequence[str]) -> BoosterParams:
    """Refer to columns by index, since XGBoost rejects some characters in names, and keep the last `eval_metric`."""
    params = dict(params)
    if isinstance(signs := params.get("monotone_constraints"), dict):
        params["monotone_constraints"] = f"({','.join(str(signs.get(name, 0)) for name in columns)})"
    if isinstance(name_sets := params.get("interaction_constraints"), list):
        index_sets = [[columns.index(name) for name in names if name in columns] for names in name_sets]
        params["interaction_constraints"] = json.dumps(index_sets)
    if isinstance(metrics := params.get("eval_metric"), list):
        params["eval_metric"] = metrics[-1]
    return params


def validate_constraints(params: BoosterParams, columns: Sequence[str]) -> None:
    """Raise if a constraint names a column that is not in `columns`."""
    names = [*params.get("monotone_constraints", ()), *chain(*params.get("interaction_constraints", ()))]
    for name in names:
        if name not in columns:
            raise LeaffoldError(
                f"A constraint names {name!r}, which the trees do not use.{suggest_name(name, columns)}"
            )


def validate_constrained_head(config: "Config", *, uses_leaves: bool) -> None:
    """Raise if `booster` has a constraint, and the prediction is not only that of trees on the table's columns."""
    if config.head.kinds == ["xgboost"] and not uses_leaves:
        return
    head = "a head that learns from leaves" if uses_leaves else f"head.kind {config.head.kind}"
    for key in ("monotone_constraints", "interaction_constraints"):
        if getattr(config.booster, key):
            raise LeaffoldError(
                f"booster.{key} would not hold for {head}. Use head.kind xgboost, with head.leaves none."
            )


def has_ranking_metric(params: BoosterParams) -> bool:
    """Return whether `eval_metric` depends only on the order of the scores."""
    return to_positional_params(params, []).get("eval_metric") in ("auc", "aucpr")


def validate_positive_weight(config: "Config", target: Target) -> None:
    """Raise if `booster.scale_pos_weight` would have no effect, or if validation cannot compare its values."""
    weights = set(config.booster.scale_pos_weight)
    if weights <= {1}:
        return
    if not target.task.is_classification or target.has_output_per_class:
        raise LeaffoldError(
            f"booster.scale_pos_weight applies only to a binary task, not to {target.task_name}. Use a weight column."
        )
    if config.head.kind != "xgboost":
        raise LeaffoldError(
            f"booster.scale_pos_weight applies only to head.kind xgboost, not to {config.head.kind}. "
            "Use a weight column."
        )
    if len(weights) > 1 and not has_ranking_metric(config.booster.expand_grid()[0]):
        raise LeaffoldError(
            "Each value of booster.scale_pos_weight defines a different loss, so validation cannot compare them. "
            "Give one value, or set booster.eval_metric to auc or aucpr."
        )


def validate_labels(shard: DataShard, grid: Sequence[BoosterParams]) -> None:
    """Raise on every worker if any worker has a label outside the domain of an objective in `grid`."""
    for objective in dict.fromkeys(params.get("objective") for params in grid):
        if objective not in _LABEL_DOMAINS:
            continue
        rule, is_valid = _LABEL_DOMAINS[objective]
        # XGBoost checks the float32 values.
        if invalid_count := shard.allreduce_count(~is_valid(shard.y.astype(np.float32))):
            raise LeaffoldError(
                f"booster.objective {objective} requires the label {shard.target.column!r} to be {rule}, which fails "
                f"in {invalid_count:,} of the rows. Correct or remove them, or choose another objective."
            )


def validate_params(params: BoosterParams, target: Target) -> None:
    """Raise if `params` are unsupported, or if XGBoost rejects or does not know them when training on two rows."""
    import xgboost

    if params.get("booster") == "gblinear":
        raise LeaffoldError("The xgboost head grows trees, so booster.booster cannot be gblinear.")
    if params.get("tree_method") == "exact":
        raise LeaffoldError("tree_method exact takes neither categories nor several workers. Use hist or approx.")
    if target.task.is_classification and params["objective"] != target.task.xgboost_objective:
        raise LeaffoldError(
            f"A {target.task_name} task needs probabilities, so its objective is {target.task.xgboost_objective}."
        )
    probe_params: BoosterParams = {"num_class": target.output_count} if target.has_output_per_class else {}
    probe_params |= to_positional_params(params, ["x"])
    # The driver need not have the workers' GPU.
    probe_params |= {"device": "cpu", "validate_parameters": True, "verbosity": 1}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            xgboost.train(probe_params, xgboost.DMatrix(np.array([[0.0], [1.0]]), np.full(2, 0.5)), 1)
        except xgboost.core.XGBoostError as error:
            cause = re.sub(r"^\[.*?\] \S+: ", "", get_first_line(error))
            raise LeaffoldError(f"XGBoost refuses the booster section: {cause}") from None
    messages = [str(warning.message) for warning in caught if "not used" in str(warning.message)]
    unused_keys = [key for key in params if any(f'"{key}"' in message for message in messages)]
    valid_keys = [*xgboost.XGBModel().get_params(), "search_seconds"]
    errors = [f"Unknown key {key!r}.{suggest_name(key, valid_keys)}" for key in unused_keys if key not in valid_keys]
    if errors:
        raise LeaffoldError("In booster: " + " ".join(errors))
