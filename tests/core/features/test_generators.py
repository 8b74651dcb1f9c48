from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from core_fits import PRODUCT_ROLES, fit_core, fit_features
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import TargetEncoder

from leaffold.core import serialization
from leaffold.core.data.frames import to_arrow
from leaffold.core.features import featurizer
from leaffold.core.features.base import FeatureSpec, GeneratedFeatures
from leaffold.core.model_validation import validate_model
from leaffold.demo import products

HOLDOUT_SPLIT_INDEX = 5


def fit_feature_frame(frame, **settings):
    shard, *_ = fit_features(frame, **PRODUCT_ROLES | settings)
    return shard.table.to_pandas().assign(split_index=shard.split_index)


def test_label_means_match_scikit_learn_on_the_other_folds():
    features = fit_feature_frame(
        products(2000).assign(shop=lambda frame: frame.product_id**2 % 211), categorical="shop"
    )
    for split_index, split_rows in features.groupby("split_index"):
        training_rows = features[~features.split_index.isin([split_index, HOLDOUT_SPLIT_INDEX])]
        oracle = TargetEncoder(smooth=10).fit(training_rows[["shop"]], training_rows.clicked)
        np.testing.assert_allclose(split_rows.shop_mean, oracle.transform(split_rows[["shop"]])[:, 0], atol=1e-6)
        np.testing.assert_allclose(
            split_rows.shop_frequency,
            split_rows.shop.map(training_rows.shop.value_counts(normalize=True)).fillna(0),
            atol=1e-6,
        )


@pytest.mark.parametrize("ticks", [1, 1000])
def test_date_parts_match_pandas(ticks):
    seconds = np.random.default_rng(0).integers(10**9, 2 * 10**9, 200).astype(float)
    seconds[0] = np.nan
    features = fit_feature_frame(products(200).assign(at=seconds * ticks), numeric=["at", "price"])
    timestamps = pd.to_datetime(features["at"] / ticks, unit="s").dt
    for part in ("month", "day", "weekday", "hour"):
        np.testing.assert_array_equal(np.floor(features[f"at_{part}"]), getattr(timestamps, part))
    assert "price_month" not in features


def test_lengths_count_characters_and_are_renamed_if_an_input_has_their_name():
    frame = products(40).assign(description=["Größe 42 ok", None] * 20, description_length=7)
    features = fit_feature_frame(frame, numeric=["description_length", "price"]).sort_values("product_id")
    assert features.description_length_.tolist()[:2] == [11, 0]
    assert features.description_words.tolist()[:2] == [3, 0]
    assert (features.description_length == 7).all()


@pytest.mark.parametrize(
    ("good", "bad", "filler"), [("很好", "太差", "这个产品的质量和价格"), ("ดีมาก", "แย่", "สินค้าและราคา")]
)
def test_text_without_spaces_is_learned(good, bad, filler):
    random = np.random.default_rng(0)
    frame = products(400)
    padding = ["".join(random.choice(list(filler), 9)) for _ in range(800)]
    frame["description"] = padding[:400] + frame.clicked.map({1: good, 0: bad}) + padding[400:]
    features = fit_feature_frame(frame)
    assert roc_auc_score(features.clicked, features.description_score) > 0.99


def test_label_bins_learn_a_word_that_marks_the_middle():
    random = np.random.default_rng(0)
    stars = random.integers(1, 6, 600)
    frame = products(600).assign(clicked=stars, description=np.where(stars == 3, "just so so", "quite a thing"))
    features = fit_feature_frame(frame, task="regression")
    assert roc_auc_score(features.clicked == 3, features.band_2) > 0.99


@serialization.serializable("test_squares")
@dataclass
class Squares:
    column: str

    def transform(self, table, models, target):
        return table[self.column].to_numpy()[:, None] ** 2


def fit_squares(shard, schema, config):
    generator = Squares("price")
    features = [FeatureSpec(name="price_squared", sources=["price"], cross_fitted=False)]
    return GeneratedFeatures(generator, features, generator.transform(shard.table, shard.model_indices, shard.target))


def test_a_new_generator_needs_only_an_entry_in_the_registry(monkeypatch):
    monkeypatch.setattr(featurizer, "FEATURE_GENERATORS", [*featurizer.FEATURE_GENERATORS, fit_squares])
    frame = products(200)
    fitted = fit_core(frame, **PRODUCT_ROLES, **{"leaves.blocks": [{"trees": 2}]}).fitted
    reloaded = serialization.from_bytes(serialization.to_bytes(fitted))
    validate_model(reloaded)
    table = to_arrow(frame)
    assert "price_squared" in reloaded.metrics["head_columns"]
    assert "price_squared" in reloaded.leaves.columns
    np.testing.assert_allclose(reloaded.transform(table)["price_squared"], frame.price**2, rtol=1e-6)
    np.testing.assert_array_equal(reloaded.predict(table)["probability"], fitted.predict(table)["probability"])
