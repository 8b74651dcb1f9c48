"""With random labels, any signal in what `transform` returns for the training rows, or in the holdout, is a leak."""

import numpy as np
import pandas as pd
import pytest
from leaf_fits import fit_with_leaves
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.preprocessing import OneHotEncoder

from leaffold.core.data.frames import to_arrow

ROW_COUNT = 2400
SETTINGS = {
    "label": "y",
    "numeric": ["x"],
    "categorical": ["zip"],
    "booster": {"n_estimators": [10, 60], "learning_rate": 0.2},
    "leaves.blocks": [{"library": "xgboost", "trees": 40, "depth": 6, "learning_rate": 0.3}],
}


def make_table(seed, copy_count, has_text=True, label_per_entity=False):
    """Rows of an entity share their text and `zip`, and without text also `x`."""
    rng = np.random.default_rng(seed)
    entity = np.arange(ROW_COUNT) // copy_count
    frame = pd.DataFrame({"id": np.arange(ROW_COUNT), "entity": entity})
    frame["zip"] = np.array([f"{code:05d}" for code in rng.integers(rng.choice([300, 900]), size=ROW_COUNT)])[entity]
    frame["x"] = rng.normal(size=ROW_COUNT) if has_text else rng.normal(size=ROW_COUNT)[entity]
    if has_text:
        texts = [" ".join(f"w{word}" for word in row) for row in rng.integers(1500, size=(ROW_COUNT, 10))]
        frame["text"] = np.array(texts)[entity]
    labels = rng.integers(2, size=ROW_COUNT)
    return frame.assign(y=labels[entity] if label_per_entity else labels)


def fit_model(frame, **settings):
    text = {"text": "text"} if "text" in frame else {}
    return fit_with_leaves(frame, "binary", **SETTINGS | text | settings)


def change_dtypes(frame):
    return frame.assign(zip=frame.zip.astype(int), x=frame.x.astype(str), id=frame.id.astype(float))


def compute_leaf_auc(features, frame, groups=None):
    """Return the AUC that a later model reaches by cross-validation on the leaf ids that are not null."""
    has_leaves = features.leaves_xgboost.notna().to_numpy()
    leaves = OneHotEncoder().fit_transform(np.stack(features.leaves_xgboost[has_leaves]))
    y = frame.y[has_leaves]
    groups = (frame.entity if groups is None else groups)[has_leaves]
    learner = RidgeClassifier(alpha=100)
    scores = cross_val_predict(learner, leaves, y, groups=groups, cv=GroupKFold(), method="decision_function")
    return roc_auc_score(y, scores)


@pytest.mark.parametrize(
    ("seed", "copy_count", "has_text", "has_id"),
    [(0, 1, True, False), (1, 3, True, True), (2, 12, True, False), (3, 1, False, False), (4, 12, False, True)],
)
def test_no_feature_or_metric_shows_signal_in_random_row_labels(seed, copy_count, has_text, has_id):
    frame = make_table(seed, copy_count, has_text)
    model = fit_model(frame, **{"id": "id"} if has_id else {})
    features = model.transform(frame)
    pd.testing.assert_frame_equal(model.transform(change_dtypes(frame)).iloc[:, 3:], features.iloc[:, 3:])
    for column in model.fitted.featurizer.features:
        assert roc_auc_score(frame.y, features[column.name]) == pytest.approx(0.5, abs=0.055), column.name
    assert compute_leaf_auc(features, frame) < 0.56
    for name in {"holdout", "holdout_seen", "holdout_without_text"} & model.metrics.keys():
        assert model.metrics[name]["auc"] == pytest.approx(0.5, abs=0.1), name
    # Control: the model that has learnt from every row does show signal.
    in_sample = model.fitted.featurizer.add_features(
        to_arrow(frame), np.full(ROW_COUNT, model.fitted.featurizer.folds.refit_model_index)
    )
    assert roc_auc_score(frame.y, in_sample["zip_mean"]) > 0.6


@pytest.mark.parametrize(("seed", "copy_count", "has_text"), [(5, 2, True), (6, 4, True), (7, 10, False)])
def test_holdout_shows_no_signal_in_random_entity_labels(seed, copy_count, has_text):
    frame = make_table(seed, copy_count, has_text, label_per_entity=True)
    metrics = fit_model(frame).metrics
    lower_bound, upper_bound = metrics["holdout"]["intervals"]["auc"]
    assert lower_bound - 0.03 < 0.5 < upper_bound + 0.03
    assert metrics["holdout_seen"]["auc"] > 0.99


@pytest.mark.parametrize(("copy_count", "settings"), [(1, {}), (1, {"id": "id"}), (3, {"id": "id"})])
def test_training_rows_stay_safe_after_another_column_changes(copy_count, settings):
    frame = make_table(8, copy_count)
    if settings:
        frame.loc[::9, "text"] = None
    model = fit_model(frame, **settings)
    before = model.transform(frame)
    after = model.transform(frame.assign(x=frame.x.round(1)))
    columns = ["text_score", "zip_mean", "seen_by_leaves"]
    pd.testing.assert_frame_equal(after[columns], before[columns])
    assert before.seen_by_leaves.mean() == pytest.approx(0.425, abs=0.05)
    assert list(after.leaves_xgboost.isna()) == list(after.seen_by_leaves)


def test_hybrid_mode_returns_the_in_sample_leaves_and_marks_them():
    frame = make_table(9, 1)
    features = fit_model(frame, **{"leaves.mode": "hybrid"}).transform(frame)
    assert compute_leaf_auc(features[features.seen_by_leaves], frame[features.seen_by_leaves]) > 0.65
    assert compute_leaf_auc(features[~features.seen_by_leaves], frame[~features.seen_by_leaves]) < 0.56


@pytest.mark.parametrize("settings", [{}, {"id": "id"}])
def test_new_rows_of_known_entities_get_leaves(settings):
    frame = make_table(10, 3)
    features = fit_model(frame, **settings).transform(frame.assign(x=frame.x + 1, id=frame.id + ROW_COUNT))
    assert features.leaves_xgboost.notna().all()


def test_rows_that_the_trees_saw_are_withheld_in_a_table_of_few_distinct_rows():
    frame = make_table(11, 40, has_text=False)
    model = fit_model(frame)
    is_seen = model.transform(frame).seen_by_leaves
    assert model.fitted.featurizer.folds.holdout_scope == "seen_entities"
    assert is_seen.groupby(frame.entity).nunique().max() == 1
    assert is_seen.sum() >= model.rules().query("tree == 0").rows.sum() > 0
    assert is_seen.mean() < 0.6


def test_leaves_do_not_recover_labels_from_out_of_fold_encodings():
    frame = make_table(12, 1, has_text=False).assign(zip=lambda frame: frame.zip.astype(int) % 300)
    block = {"library": "xgboost", "trees": 100}
    aucs = []
    for columns in ([], ["zip", "x", "zip_mean", "zip_frequency", "joint_score"]):
        model = fit_model(frame, **{"leaves.blocks": [block | {"columns": columns}]})
        fold_models = pd.Series(model.fitted.featurizer.folds.get_model_indices(to_arrow(frame)))
        aucs.append(compute_leaf_auc(model.transform(frame), frame, fold_models))
    assert aucs[0] < 0.55
    assert aucs[1] > 0.57


@pytest.mark.parametrize("holdout", [0, 0.15])
def test_with_time_later_rows_get_features_from_all_training_rows(holdout):
    frame = make_table(13, 1)
    frame["text"] += np.where(frame.id < 0.9 * ROW_COUNT, "", np.where(frame.y, " fresh", " stale"))
    model = fit_model(frame, time="id", **{"folds.holdout": holdout, "text_model.C": 3})
    later = make_table(14, 1).assign(id=ROW_COUNT + 1)
    later["text"] += np.where(later.y, " fresh", " stale")
    assert roc_auc_score(later.y, model.transform(later).text_score) > 0.9
    latest = frame[-200:]
    assert roc_auc_score(latest.y, model.transform(latest).text_score) < 0.62
