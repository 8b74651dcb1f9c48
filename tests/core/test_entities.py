"""Tables whose texts or rows repeat: the model must suit both seen and new entities, and say which it measured."""

import numpy as np
import pandas as pd
import pytest
from core_fits import fit_core, make_shard
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

from leaffold.core.data.frames import to_arrow

ROLES = {"label": "y", "text": "text", "numeric": "x"}


def make_texts(rng, count):
    return np.array([" ".join(f"w{word}" for word in row) for row in rng.integers(1500, size=(count, 10))])


def make_copies(entity_count, copy_count, seed=0):
    """The last word agrees with the entity's label in 80% of the entities. `x` is noise that differs by row."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=entity_count)
    words = np.where(y ^ (rng.random(entity_count) < 0.2), " good", " bad")
    frame = pd.DataFrame({"text": np.char.add(make_texts(rng, entity_count), words), "y": y})
    frame = frame.loc[frame.index.repeat(copy_count)].reset_index(drop=True)
    return frame.assign(x=rng.normal(size=len(frame)))


def make_click_log(product_indices, seed):
    """Return the rows and their true margins. Each product has an effect that its words do not show."""
    products = np.random.default_rng(0)
    texts = make_texts(products, 2000)
    effects = products.normal(size=2000)
    rng = np.random.default_rng(seed)
    x = rng.normal(size=len(product_indices))
    margins = effects[product_indices] + x
    frame = pd.DataFrame({"text": texts[product_indices], "x": x, "y": rng.logistic(size=len(x)) < margins})
    return frame, margins


def predict_positive(model, frame):
    return np.stack(model.predict(frame).probability)[:, 1]


def get_parts(frame, **settings):
    rows, _ = make_shard(frame.assign(row=np.arange(len(frame))), **ROLES | {"ignore": "row"} | settings)
    return pd.Series(rows.split_index, rows.table["row"].to_numpy()).sort_index(), rows.folds


def test_copies_cost_nothing_on_new_texts_and_the_holdout_measures_those():
    copies = make_copies(2000, 3)
    new = make_copies(3000, 1, seed=1)
    model = fit_core(copies, **ROLES)
    new_loss = log_loss(new.y, predict_positive(model, new))
    assert new_loss < 1.03 * log_loss(new.y, predict_positive(fit_core(copies[::3], **ROLES), new))
    lower_bound, upper_bound = model.metrics["holdout"]["intervals"]["log_loss"]
    assert lower_bound < new_loss < upper_bound
    returning = copies[::3].assign(x=0.0)
    assert log_loss(returning.y, predict_positive(model, returning)) < 0.02
    assert model.metrics["holdout_seen"]["log_loss"] < 0.02
    # Control: folds that separate the copies report a holdout that new texts do not bear out.
    by_row = fit_core(copies.assign(row=np.arange(len(copies))), **ROLES, group="row")
    assert by_row.metrics["holdout"]["log_loss"] < new_loss - 0.2


@pytest.mark.parametrize("kind", ["xgboost", "linear"])
def test_click_log_is_near_the_true_probabilities_for_returning_products(kind):
    train, _ = make_click_log(np.arange(6000) % 200, seed=1)
    returning, true_margins = make_click_log(np.arange(6000) % 200, seed=2)
    new, _ = make_click_log(200 + np.arange(6000) % 1800, seed=3)
    model = fit_core(train, **ROLES, head={"kind": kind})
    returning_loss = log_loss(returning.y, predict_positive(model, returning))
    new_loss = log_loss(new.y, predict_positive(model, new))
    # Estimating an effect from 30 rows costs about 0.015.
    assert returning_loss < log_loss(returning.y, 1 / (1 + np.exp(-true_margins))) + 0.025
    assert returning_loss < new_loss - 0.04
    assert new_loss < log_loss(new.y, 1 / (1 + np.exp(-0.83 * new.x))) + 0.015


@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_repeated_rows_without_text_are_remembered_but_do_not_inflate_the_holdout(task):
    rng = np.random.default_rng(0)
    entities = pd.DataFrame({"x": rng.normal(size=250), "y": rng.integers(4, size=250)})
    frame = pd.concat([entities] * 10, ignore_index=True)
    frame.loc[rng.random(len(frame)) < 0.05, "y"] = 0
    model = fit_core(frame, label="y", numeric="x", task=task)
    prediction = model.predict(entities).prediction
    if task == "multiclass":
        assert model.metrics["holdout"]["accuracy"] < 0.45
        assert (prediction == entities.y).mean() > 0.99
    else:
        assert model.metrics["holdout"]["r2"] < 0.1
        assert root_mean_squared_error(entities.y, prediction) < 0.25


def test_duplicates_from_a_join_do_not_make_an_entity_look_certain():
    frame, _ = make_click_log(np.arange(1500) % 500, seed=1)
    returning, _ = make_click_log(np.arange(3000) % 500, seed=2)
    losses = [
        log_loss(returning.y, predict_positive(fit_core(pd.concat([frame] * copy_count), **ROLES), returning))
        for copy_count in (1, 3)
    ]
    assert losses[1] < losses[0] + 0.015


def test_explanations_credit_the_entity_and_sum_to_the_prediction():
    frame = make_copies(300, 3)
    model = fit_core(frame, **ROLES)
    explained = model.explain(pd.concat([frame[:30], make_copies(30, 1, seed=1)], ignore_index=True))
    contributions = pd.DataFrame(explained.contributions.tolist())
    assert (contributions["(entity)"][:30] > 0).tolist() == (frame.y[:30] == 1).tolist()
    assert not contributions["(entity)"][30:].any()
    np.testing.assert_allclose(1 / (1 + np.exp(-contributions.sum(axis=1))), np.stack(explained.probability)[:, 1])


@pytest.mark.parametrize("booster", [{"max_depth": 1}, {"monotone_constraints": {"x": 1}}])
def test_stumps_and_constraints_get_no_entity_offset(booster):
    assert fit_core(make_copies(200, 3), **ROLES, booster=booster).fitted.entity_effects is None


def test_the_text_with_most_distinct_values_is_the_entity_and_the_next_one_replaces_an_empty_text():
    frame = make_copies(400, 3).assign(title=lambda frame: "title " + (frame.index // 12).astype(str))
    frame.loc[:299, "text"] = None
    parts, folds = get_parts(frame, text=["title", "text"])
    assert folds.entities.texts == ["text", "title"]
    assert parts.groupby(frame.text.fillna(frame.title)).nunique().max() == 1
    assert parts[300:].groupby(frame.title).nunique().max() > 1


def test_a_dominant_text_is_in_every_fold_and_not_in_the_holdout():
    frame = make_copies(2000, 1)
    frame.loc[:599, "text"] = "no description"
    parts, folds = get_parts(frame)
    assert set(parts[:600]) == set(range(folds.fold_count))
    assert set(parts[600:]) == set(range(folds.fold_count + 1))
    np.testing.assert_array_equal(folds.get_model_indices(to_arrow(frame)), folds.model_by_split[parts])


def test_with_few_entities_the_holdout_covers_seen_ones_and_the_id_keeps_the_folds():
    frame = make_copies(8, 100).assign(id=np.arange(800))
    parts, folds = get_parts(frame, id="id")
    assert folds.holdout_scope == "seen_entities"
    assert parts.groupby(frame.text).nunique().min() == folds.fold_count + 1
    np.testing.assert_array_equal(
        folds.get_model_indices(to_arrow(frame.assign(x=0.0, id=frame.id * 1.0))), folds.model_by_split[parts]
    )
    assert fit_core(frame, **ROLES).metrics["holdout"]["auc"] > 0.99


def test_with_time_statistics_of_earlier_rows_keep_the_head_calibrated_for_new_texts():
    frame = make_copies(1200, 3).sample(frac=1, random_state=0).assign(day=np.arange(3600))
    new = make_copies(3000, 1, seed=1)
    model = fit_core(frame, **ROLES, time="day")
    assert model.fitted.featurizer.folds.holdout_scope == "latest_rows"
    assert "entity_count" in model.metrics["head_columns"]
    probabilities = predict_positive(model, new)
    assert roc_auc_score(new.y, probabilities) > 0.75
    # The best possible loss is 0.50. A head that trusted the memorized text scores would be above 0.8.
    assert log_loss(new.y, probabilities) < 0.62
