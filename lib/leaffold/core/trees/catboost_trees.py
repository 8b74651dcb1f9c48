"""CatBoost: fitting a block, and parsing its .cbm models."""

from typing import TYPE_CHECKING, Any

import numpy as np

from leaffold.config.leaves import EnsembleSpec
from leaffold.core.trees.catboost_json import JsonObject, Split, build_forest, export_json
from leaffold.core.trees.catboost_predictor import CatBoostLeafPredictor, import_catboost, load_model
from leaffold.core.trees.forest import Forest
from leaffold.core.trees.library import ExternalModel, TrainingData, TrainingProblem

if TYPE_CHECKING:
    import catboost

_MISSING_CODE = -1


def check_installed() -> None:
    import_catboost()


def fit_forest(spec: EnsembleSpec, problem: TrainingProblem) -> Forest:
    params: dict[str, Any] = {
        "loss_function": problem.select_objective(regression="RMSE", binary="Logloss", multiclass="MultiClass"),
        # One tree has the outputs of all classes.
        "iterations": spec.trees,
        "depth": spec.depth or (15 if spec.leaves else 6),
        "learning_rate": spec.learning_rate,
        "random_seed": spec.seed,
        "bootstrap_type": "Bernoulli" if spec.subsample < 1 else "No",
        # Above this size CatBoost splits on label statistics, which only CatBoost can evaluate and no rule can state.
        "one_hot_max_size": 2**16 - 1,
        "thread_count": problem.threads,
        "logging_level": "Silent",
        "allow_writing_files": False,
    }
    if spec.subsample < 1:
        params["subsample"] = spec.subsample
    if spec.leaves:
        params |= {"grow_policy": "Lossguide", "max_leaves": spec.leaves}
    train = _create_pool(problem.train, problem)
    model = import_catboost().CatBoost(params | spec.params)
    if problem.validation:
        model.fit(train, eval_set=_create_pool(problem.validation, problem), early_stopping_rounds=spec.early_stopping)
    else:
        model.fit(train)

    document = export_json(model, train)
    features_info = document["features_info"]
    hashes = features_info.get("cat_features_hash") or []
    code_by_hash = {entry["hash"] % 2**32: int(entry["value"]) for entry in hashes}

    def convert_one_hot_split(split: JsonObject, _tree: int, _right_leaves: range) -> Split:
        if split["split_type"] != "OneHotFeature":
            raise ValueError("one_hot_max_size must cover every category")
        feature = features_info["categorical_features"][split["cat_feature_index"]]["flat_feature_index"]
        code = code_by_hash[split["value"] % 2**32]
        if code == _MISSING_CODE:
            return Split(feature, missing_goes_right=True, split_categories=[])
        return Split(feature, split_categories=[code])

    return build_forest(document, convert_one_hot_split)


def _create_pool(data: TrainingData, problem: TrainingProblem) -> "catboost.Pool":
    import pandas as pd

    columns = dict(enumerate(data.x.T))
    categorical_indices = np.flatnonzero(problem.is_categorical).tolist()
    for index in categorical_indices:
        columns[index] = np.nan_to_num(columns[index], nan=_MISSING_CODE).astype(np.int32)
    return import_catboost().Pool(
        pd.DataFrame(columns), data.y, categorical_indices, weight=data.weight, thread_count=problem.threads
    )


def matches_format(content: bytes) -> bool:
    return content.startswith(b"CBM1")


def parse_model_file(content: bytes) -> ExternalModel:
    model = load_model(content)
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise ValueError("it has text or embedding features, and a block takes numbers and categories")
    names = model.feature_names_
    has_names = all(names) and names != [str(index) for index in range(len(names))]
    return ExternalModel(
        # The categorical splits are placeholders until `to_forest` has a sample.
        build_forest(export_json(model)),
        feature_count=len(names),
        feature_names=names if has_names else [],
        leaf_predictor=CatBoostLeafPredictor.from_bytes(content) if model.get_cat_feature_indices() else None,
    )
