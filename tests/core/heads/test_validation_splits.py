"""The fallback split, for a head that has only one fold to learn from."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from core_fits import make_shard

from leaffold.core.data.shard import SAMPLE_KEY
from leaffold.core.heads import linear
from leaffold.core.heads.base import build_validation_splits


def make_last_fold_shard(**roles):
    indices = np.arange(2000)
    frame = pd.DataFrame({"x": indices, "y": indices % 2, "shop": indices // 20, "day": indices // 10})
    shard, _ = make_shard(frame, label="y", numeric="x", **roles)
    return shard.take(np.flatnonzero(shard.split_index == shard.folds.fold_count - 1))


def test_groups_stay_on_one_side():
    shard = make_last_fold_shard(group="shop")
    [(train_mask, valid_mask)] = build_validation_splits(shard, np.ones(len(shard), bool))
    shops = shard.table["shop"].to_numpy()
    assert set(shops[train_mask]).isdisjoint(shops[valid_mask])
    assert 0.2 < valid_mask.mean() < 0.4


@pytest.mark.parametrize("column", ["day", SAMPLE_KEY])
def test_validation_rows_are_later_than_training_rows(column):
    shard = make_last_fold_shard(time="day")
    days = shard.table["day"].to_numpy()
    shard.table = pa.table({column: days})
    for [(train_mask, valid_mask)] in (
        build_validation_splits(shard, np.ones(len(shard), bool)),
        linear._build_lane_splits(shard),
    ):
        assert days[train_mask].max() < days[valid_mask].min()
        assert 0.2 < valid_mask.mean() < 0.4
