import numpy as np
import pandas as pd
import pytest
from core_fits import PRODUCT_ROLES, make_shard

from leaffold import LeaffoldError
from leaffold.core.data.frames import to_arrow
from leaffold.demo import products


def assign_splits(frame, **settings):
    shard, _ = make_shard(frame, **PRODUCT_ROLES | settings)
    return pd.Series(shard.split_index, shard.table["product_id"].to_numpy()).sort_index(), shard


def test_split_fractions_follow_the_config():
    splits, _ = assign_splits(products(20_000), folds={"count": 4, "holdout": 0.2})
    np.testing.assert_allclose(splits.value_counts(normalize=True), 0.2, atol=0.015)


def test_row_order_column_order_and_dtype_change_nothing():
    frame = products(500).assign(category=lambda f: f.product_id % 7, rating=lambda f: f.rating.round())
    other = frame.sample(frac=1, random_state=0).iloc[:, ::-1]
    other = other.astype({"category": float, "rating": "int8", "price": "float32", "description": "category"})
    pd.testing.assert_series_equal(assign_splits(frame)[0], assign_splits(other)[0])


def test_duplicates_stay_together_whatever_their_id_and_label():
    frame = products(400)
    splits, _ = assign_splits(
        pd.concat([frame, frame.assign(product_id=frame.product_id + 400, clicked=1 - frame.clicked)])
    )
    np.testing.assert_array_equal(splits[:400], splits[400:])


@pytest.mark.parametrize("group_count", [3, 4, 7, 60, 900])
def test_a_group_stays_in_one_split_and_no_split_is_empty(group_count):
    frame = products(2000).assign(shop=lambda f: f.product_id % group_count)
    splits, shard = assign_splits(frame, group="shop")
    assert splits.groupby(frame.shop).nunique().max() == 1
    assert shard.folds.fold_count >= 2
    assert set(splits) == set(range(shard.folds.fold_count + 1))


@pytest.mark.parametrize("seed", range(8))
def test_time_blocks_are_ordered_and_never_empty_even_with_ties(seed):
    rng = np.random.default_rng(seed)
    days = np.r_[0, 1, 2, rng.geometric(rng.uniform(0.02, 0.9), 297) - 1] * rng.choice([-1, 1])
    frame = products(300).assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"))
    splits, shard = assign_splits(frame, time="day")
    spans = frame.day.groupby(splits).agg(["min", "max"])
    assert list(spans.index) == list(range(shard.folds.fold_count + 1))
    assert (spans["max"].to_numpy()[:-1] < spans["min"].to_numpy()[1:]).all()
    for split, model in enumerate(shard.folds.model_by_split):
        assert (
            model < 0
            if split == 0
            else np.flatnonzero(shard.folds.training_masks[model]).tolist() == list(range(split))
        )


@pytest.mark.parametrize("settings", [{}, {"folds.scheme": "split"}, {"group": "shop"}, {"time": "shop"}])
@pytest.mark.parametrize("holdout", [0, 0.15])
def test_no_split_is_scored_by_a_model_that_saw_it_or_the_holdout(settings, holdout):
    frame = products(1000).assign(shop=lambda f: f.product_id % 300)
    _, shard = assign_splits(frame, **settings | {"folds.holdout": holdout})
    for split in np.unique(shard.split_index):
        if (model := shard.folds.model_by_split[split]) >= 0:
            assert not shard.folds.training_masks[model, [split, -1]].any()
    np.testing.assert_array_equal(shard.folds.get_model_indices(shard.table), shard.model_indices)
    assert shard.folds.get_model_indices(to_arrow(frame[:0])).size == 0


def test_a_few_combinations_are_spread_over_all_folds():
    frame = products(2000)
    splits, _ = assign_splits(frame, text=[], numeric=[])
    assert (splits.groupby(frame.category).nunique() == 6).all()


@pytest.mark.parametrize(("times", "message"), [([1.0, np.nan], "missing in 50 rows"), ([1, 2], "three different")])
def test_times_that_cannot_order_the_rows_are_refused(times, message):
    with pytest.raises(LeaffoldError, match=message):
        assign_splits(products(100).assign(day=times * 50), time="day")


@pytest.mark.parametrize("weights", [[1, -1], [1, np.nan], [1, np.inf], [0, 0]])
def test_unusable_weights_are_refused(weights):
    with pytest.raises(LeaffoldError, match="weight column 'w'"):
        assign_splits(products(100).assign(w=weights * 50), weight="w")
