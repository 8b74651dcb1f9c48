import numpy as np
import pandas as pd
import pytest
import xgboost
from core_fits import PRODUCT_ROLES, fit_core

from leaffold.core.data.frames import to_arrow
from leaffold.demo import products
from leaffold.io.parquet import LocalParquet
from leaffold.io.storage import Location
from leaffold.pipeline.local_predict import predict_locally

FAST = {"booster": {"n_estimators": 25, "learning_rate": 0.2}, "head": {"select": False}}
ROLES = {"id": "product_id", "text": ["description"], "numeric": ["rating"], **FAST}
SETTINGS_BY_CASE = {
    "binary": PRODUCT_ROLES | FAST,
    "without joint": PRODUCT_ROLES | FAST | {"text_model": {"joint": False}},
    "multiclass": ROLES | {"label": "category", "numeric": ["price"]},
    "regression": ROLES | {"label": "price", "task": "regression", "categorical": ["category"]},
}


@pytest.fixture(scope="module")
def models():
    return {name: fit_core(products(800), **settings) for name, settings in SETTINGS_BY_CASE.items()}


@pytest.fixture
def new_rows():
    frame = products(60, seed=3)
    frame.loc[0, ["description", "price"]] = None
    frame.loc[1, "category"] = "toys"
    return frame


def get_contributions(explained):
    return pd.DataFrame(explained["contributions"].tolist())


@pytest.mark.parametrize("case", SETTINGS_BY_CASE)
def test_contributions_sum_to_the_margin_behind_the_prediction(models, new_rows, case):
    explained = models[case].explain(new_rows)
    if case == "regression":
        expected = explained["prediction"]
    else:
        probabilities = np.stack(explained["probability"])
        expected = np.log(
            probabilities.max(axis=1) if case == "multiclass" else probabilities[:, 1] / probabilities[:, 0]
        )
    np.testing.assert_allclose(explained["margin"], expected, atol=1e-5)
    np.testing.assert_allclose(get_contributions(explained).sum(axis=1), expected, atol=1e-5)


@pytest.mark.parametrize("case", ["binary", "without joint", "regression"])
def test_base_contribution_is_constant(models, new_rows, case):
    assert bool(models[case].fitted.head.base_margin_columns) == (case != "without joint")
    explained = models[case].explain(new_rows)
    assert get_contributions(explained)["(base)"].std() < 1e-4 * explained["margin"].std()


def test_tree_contributions_match_xgboost_shap_values(models, new_rows):
    model = models["without joint"]
    head = model.fitted.head
    x = head.encoder.to_matrix(model.fitted.compute_serving_features(to_arrow(new_rows)))
    feature_types = ["c" if name == "category" else "q" for name in head.encoder.columns]
    booster = xgboost.Booster(model_file=bytearray(head.booster.content))
    expected = booster.predict(
        xgboost.DMatrix(x, feature_types=feature_types, enable_categorical=True), pred_contribs=True
    )
    np.testing.assert_allclose(
        get_contributions(model.explain(new_rows))[[*head.encoder.columns, "(base)"]], expected, atol=1e-5
    )


def test_joint_model_term_is_attributed_to_the_changed_column(models, new_rows):
    rows = new_rows.iloc[[5, 5, 5]].assign(rating=[1.0, 5.0, 1.0])
    rows["description"] = ["scratched tent", "scratched tent", "handmade tent"]
    contributions = get_contributions(models["binary"].explain(rows))
    assert (contributions.iloc[1] - contributions.iloc[0]).idxmax() == "rating"
    assert (contributions.iloc[2] - contributions.iloc[0]).idxmax() == "description_score"


def test_words_keep_their_case_and_sum_to_the_text_margin(models, new_rows):
    texts = ["HANDMADE  kettle", "scratched kettle", "qwertz", None]
    model = models["binary"]
    rows = new_rows.head(4).assign(description=texts)
    words = [row["description"] for row in model.explain(rows)["words"]]
    word_terms = [{item["word"]: item["contribution"] for item in row} for row in words]
    assert word_terms[0]["HANDMADE"] > 0 > word_terms[1]["scratched"]
    assert set(word_terms[0]) == {"HANDMADE", "kettle", "HANDMADE kettle"}
    assert words[2:] == [[], []]
    score = model.fitted.compute_serving_features(to_arrow(rows))["description_score"].to_numpy()
    margins = np.log(score / (1 - score))
    np.testing.assert_allclose([sum(row.values()) for row in word_terms], margins - margins[3], atol=1e-4)


def test_single_row_and_empty_frame_match_a_batch(models, new_rows):
    model = models["multiclass"]
    batch = model.explain(new_rows)
    single = model.explain(new_rows.iloc[[7]])
    assert single["contributions"][7] == pytest.approx(batch["contributions"][7], abs=1e-6)
    assert single["words"][7] == batch["words"][7]
    assert list(model.explain(new_rows.head(0))) == list(batch)


def test_feature_named_margin_is_not_overwritten():
    frame = products(200).rename(columns={"price": "margin"})
    explained = fit_core(frame, label="clicked", numeric=["margin"], **FAST).explain(frame)
    assert list(explained) == [*frame, "prediction", "probability", "margin_", "contributions"]
    assert explained["margin"].equals(frame["margin"])


def test_spark_and_cli_explanations_match_pandas(spark, models, new_rows, tmp_path):
    model = models["binary"]
    path = str(tmp_path / "new.parquet")
    new_rows.to_parquet(path)
    model.explain(spark.read.parquet(path)).write.parquet(str(tmp_path / "spark"))
    predict_locally(model.fitted, LocalParquet.open(path, [path], None), Location.parse(tmp_path / "local"), True)
    expected = model.explain(new_rows)
    for directory_name in ("spark", "local"):
        actual = pd.read_parquet(tmp_path / directory_name).sort_values("product_id", ignore_index=True)
        assert list(actual) == list(expected)
        pd.testing.assert_frame_equal(get_contributions(actual), get_contributions(expected), atol=1e-6)
        assert [list(row["description"]) for row in actual["words"]] == [
            row["description"] for row in expected["words"]
        ]


def test_input_column_named_like_a_score_gets_no_text_contribution(new_rows):
    frame = products(800).assign(description_score=lambda rows: rows.product_id % 5)
    settings = SETTINGS_BY_CASE["binary"] | {"numeric": ["price", "rating", "description_score"]}
    contributions = get_contributions(fit_core(frame, **settings).explain(new_rows.assign(description_score=1)))
    assert contributions.description_score.std() < 0.1 * contributions.description_score_.std()
