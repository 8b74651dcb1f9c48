"""XGBoost: fitting a block, and parsing its JSON and UBJSON models."""

import json
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from leaffold.config.leaves import EnsembleSpec
from leaffold.core.trees import ubjson
from leaffold.core.trees.forest import Forest
from leaffold.core.trees.library import ExternalModel, TrainingData, TrainingProblem
from leaffold.core.trees.nodes import to_offsets

if TYPE_CHECKING:
    import xgboost

# These objectives store their base score as a prediction, not as a margin.
LOGIT_LINK = ("binary:logistic", "reg:logistic")
LOG_LINK = ("count:poisson", "reg:gamma", "reg:tweedie")

type _JsonObject = dict[str, Any]


def check_installed() -> None:
    """XGBoost is a required dependency."""


def parse_version(version: str) -> list[int]:
    """Return the major and the minor version."""
    return [int(part) for part in version.split(".")[:2]]


def get_feature_types(is_categorical: list[bool]) -> list[str]:
    """Return a DMatrix's `feature_types`. A matrix without columns is padded with one numeric column."""
    return ["c" if categorical else "q" for categorical in is_categorical] or ["q"]


def fit_forest(spec: EnsembleSpec, problem: TrainingProblem) -> Forest:
    import xgboost

    def create_matrix(data: TrainingData) -> xgboost.DMatrix:
        return xgboost.DMatrix(
            data.x,
            data.y,
            weight=data.weight,
            feature_types=get_feature_types(problem.is_categorical),
            enable_categorical=True,
            nthread=problem.threads,
        )

    params: dict[str, Any] = {
        "objective": problem.select_objective(
            regression="reg:squarederror", binary="binary:logistic", multiclass="multi:softprob"
        ),
        "num_class": problem.class_count if problem.is_multiclass else 0,
        "max_depth": spec.depth or (0 if spec.leaves else 6),
        "max_leaves": spec.leaves or 0,
        "grow_policy": "lossguide" if spec.leaves else "depthwise",
        "eta": spec.learning_rate,
        "subsample": spec.subsample,
        # Split on sets of categories, as the other libraries do. XGBoost's default differs between releases.
        "max_cat_to_onehot": 4,
        "seed": spec.seed,
        "nthread": problem.threads,
    }
    with xgboost.config_context(verbosity=0):
        train = create_matrix(problem.train)
        evals = [(create_matrix(problem.validation), "validation")] if problem.validation else []
        booster = xgboost.train(
            params | spec.params,
            train,
            problem.count_rounds(spec.trees),
            evals=evals,
            early_stopping_rounds=spec.early_stopping if evals else None,
            verbose_eval=False,
        )
    return parse_booster(booster[: booster.best_iteration + 1] if evals else booster)


def parse_booster(booster: "xgboost.Booster") -> Forest:
    """Return all trees, as `Booster.predict` uses them. Slice a booster that was stopped early first."""
    document = ubjson.loads(bytes(booster.save_raw("ubj")))
    return _build_forest(document["learner"])


def matches_format(content: bytes) -> bool:
    return content.startswith(b"{") and b"learner_model_param" in content


def parse_model_file(content: bytes) -> ExternalModel:
    document = ubjson.loads(content) if content.startswith(b"{L") else json.loads(content)
    learner = document["learner"]
    best_iteration = learner["attributes"].get("best_iteration")
    forest = _build_forest(learner, round_count=None if best_iteration is None else int(best_iteration) + 1)

    encodings = _get_tree_model(learner).get("cats", {}).get("enc", [])
    parsed = {
        index: _parse_categories(encoding)
        for index, encoding in enumerate(encodings)
        if len(_get_category_data(encoding))
    }
    categories = {index: values for index, values in parsed.items() if values is not None}
    feature_names = learner.get("feature_names", [])
    if feature_names and list(document["version"]) < [3, 1]:
        # Before 3.1, a data frame's categories were not saved.
        unmapped_count = learner.get("feature_types", []).count("c")
    else:
        unmapped_count = len(parsed) - len(categories)
    feature_count = int(learner["learner_model_param"]["num_feature"])
    return ExternalModel(forest, feature_count, feature_names, categories, unmapped_count)


def _parse_categories(encoding: _JsonObject) -> list[object] | None:
    """Return None for non-ASCII names from a release without `utf8_bytes`, which truncates them."""
    if "offsets" not in encoding:
        return np.asarray(encoding["values"]).tolist()
    text = np.asarray(_get_category_data(encoding)).astype(np.uint8).tobytes()
    if not text.isascii() and "utf8_bytes" not in encoding:
        return None
    return [text[start:end].decode() for start, end in pairwise(encoding["offsets"])]


def _get_category_data(encoding: _JsonObject) -> list[int] | np.ndarray:
    return encoding["utf8_bytes" if "utf8_bytes" in encoding else "values"]


def _get_tree_model(learner: _JsonObject) -> _JsonObject:
    booster = learner["gradient_booster"]
    if booster["name"] == "gblinear":
        raise ValueError("a linear booster has no leaves")
    return booster.get("gbtree", booster)["model"]


def _build_forest(learner: _JsonObject, round_count: int | None = None) -> Forest:
    """Convert the trees of the first `round_count` boosting rounds, or of all."""
    model = _get_tree_model(learner)
    base_score = _parse_base_score(learner)
    trees = model["trees"]
    if round_count is not None and "iteration_indptr" in model:
        trees = trees[: model["iteration_indptr"][round_count]]
    elif round_count is not None:
        trees_per_round = len(base_score) * int(model["gbtree_model_param"].get("num_parallel_tree", 1))
        trees = trees[: round_count * trees_per_round]

    def concatenate_field(key: str, dtype: type = np.int64) -> np.ndarray:
        return np.concatenate([[], *(tree[key] for tree in trees)], dtype=dtype, casting="unsafe")

    tree_sizes = np.array([len(tree["left_children"]) for tree in trees], np.int64)
    roots = to_offsets(tree_sizes)[:-1]
    children = np.column_stack([concatenate_field("left_children"), concatenate_field("right_children")])
    conditions = concatenate_field("split_conditions", np.float32)
    values = conditions[:, None]
    if trees and int(trees[0]["tree_param"]["size_leaf_vector"]) > 1:
        values = _parse_leaf_vectors(trees, len(base_score))
    # Newer releases store DART's tree weights with the trees.
    tree_weights = model.get("weight_drop", learner["gradient_booster"].get("weight_drop", []))
    if len(tree_weights):
        values = values * np.repeat(tree_weights[: len(trees)], tree_sizes)[:, None]
    categorical_roots = np.repeat(roots, [len(tree["categories_nodes"]) for tree in trees])
    category_counts = np.zeros(len(children), np.int64)
    category_counts[categorical_roots + concatenate_field("categories_nodes")] = concatenate_field("categories_sizes")

    # Pruning leaves unreachable nodes in the arrays. Drop them and renumber the rest.
    is_split = children[:, 0] >= 0
    split_roots = np.repeat(roots, tree_sizes)[is_split, None]
    split_children = children[is_split] + split_roots
    is_reachable = np.zeros(len(children), bool)
    is_reachable[roots] = True
    is_reachable[split_children] = True
    new_indices = to_offsets(is_reachable)
    children[is_split] = new_indices[split_children] - new_indices[split_roots]
    return Forest.from_trees(
        tree_sizes=np.diff(new_indices[to_offsets(tree_sizes)]),
        children=children[is_reachable],
        feature=concatenate_field("split_indices")[is_reachable],
        # XGBoost goes left below its condition, but not at it.
        threshold=np.nextafter(conditions, np.float32(-np.inf))[is_reachable],
        missing_goes_right=~concatenate_field("default_left", bool)[is_reachable],
        values=values[is_reachable],
        base_score=base_score,
        tree_outputs=model["tree_info"][: len(trees)],
        is_categorical=concatenate_field("split_type", bool)[is_reachable],
        category_counts=category_counts[is_reachable],
        split_categories=concatenate_field("categories")[np.repeat(is_reachable, category_counts)],
    )


def _parse_leaf_vectors(trees: list[_JsonObject], output_count: int) -> np.ndarray:
    """Return [nodes, outputs] for multi-output trees. From 3.2, a leaf's right child is its row of `leaf_weights`."""
    vectors = []
    for tree in trees:
        if "leaf_weights" in tree:
            weight_indices = np.where(np.asarray(tree["left_children"]) < 0, tree["right_children"], 0)
            vectors.append(np.reshape(tree["leaf_weights"], (-1, output_count))[weight_indices])
        else:
            vectors.append(np.reshape(tree["base_weights"], (-1, output_count)))
    return np.concatenate(vectors)


def _parse_base_score(learner: _JsonObject) -> np.ndarray:
    """Return [outputs], as margins."""
    params = learner["learner_model_param"]
    objective = learner["objective"]["name"]
    # One number before 3.1, and a list since.
    score = np.array(params["base_score"].strip("[]").split(","), np.float32).astype(np.float64)
    if objective in LOGIT_LINK:
        score = score.clip(np.float32(1e-6), np.float32(1 - 1e-6))
        score = np.log(score / (1 - score))
    elif objective in LOG_LINK or objective.startswith("survival:"):
        score = np.log(score)
    output_count = max(int(params["num_class"]), int(params.get("num_target", 1)))
    return np.broadcast_to(score, output_count)
