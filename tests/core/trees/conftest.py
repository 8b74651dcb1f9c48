import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from leaffold.config.leaves import LeavesConfig
from leaffold.core.data.encoder import Encoder
from leaffold.core.tasks.target import Target
from leaffold.core.trees import fit_blocks
from leaffold.io.external_models import load_external_models

CLASSES = {"binary": ["no", "yes"], "multiclass": ["a", "b", "c"], "regression": []}
SHOPS = ["north", "São Paulo", 'a, "b")']


class Dataset:
    """Rows with every type of column, and a label for each task that depends on all of them."""

    def __init__(self, seed, row_count=1200):
        random = np.random.default_rng(seed)
        kind_codes = random.integers(0, 40, row_count)
        shop_codes = random.integers(0, 3, row_count)
        frame = pd.DataFrame(
            {
                "price": random.gamma(2, 8, row_count).round(2),
                "score": random.normal(size=row_count),
                "change": random.integers(-3, 4, row_count).astype(float),
                "serial": random.integers(0, 400, row_count) + 2**27,
                "kind": [f"k{code}" for code in kind_codes],
                "shop": np.array(SHOPS, object)[shop_codes],
            }
        )
        for name in ("price", "change", "kind", "shop"):
            frame.loc[random.random(row_count) < 0.1, name] = np.nan
        signal = (
            (frame.price.fillna(40) > 12)
            + frame.score.where(frame.change == 0, 0)
            + np.where(frame.kind.notna(), np.sin(kind_codes), 0)
            + (shop_codes == 1)
            + frame.change.fillna(2) / 3
            + (frame.serial - 2**27) / 300
            + random.normal(0, 0.3, row_count)
        ).to_numpy()
        self.y = {
            "regression": signal,
            "binary": (signal > 1.5).astype(float),
            "multiclass": np.digitize(signal, [1, 2]).astype(float),
        }
        self.frame = frame
        self.table = pa.Table.from_pandas(frame)
        # The encoder lacks two kinds, so that they are unseen.
        self.encoder = Encoder(list(frame), {"kind": [f"k{code}" for code in range(38)], "shop": SHOPS})
        self.x = self.encoder.to_matrix(self.table)

    def fit_blocks(self, task, *blocks, weight=None, threads=1):
        config = LeavesConfig(blocks=blocks)
        target = Target("label", task, CLASSES[task])
        models = load_external_models(config)
        return fit_blocks(
            config, self.table, self.encoder, target, self.y[task], weight, threads, external_models=models
        )


@pytest.fixture(scope="session")
def train_data():
    return Dataset(seed=0)


@pytest.fixture(scope="session")
def new_data():
    return Dataset(seed=1)


@pytest.fixture(params=list(CLASSES))
def task(request):
    return request.param


@pytest.fixture
def catboost():
    return pytest.importorskip("catboost")


@pytest.fixture(params=["xgboost", "lightgbm", "catboost"])
def library(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture(scope="session")
def assert_same_partition():
    def assert_partition(actual, expected):
        """Assert that two [rows, trees] arrays of leaf ids group the rows alike, whatever their numbering."""
        expected = np.reshape(expected, (len(actual), -1))
        assert actual.shape == expected.shape
        assert actual.max() > 0
        for actual_ids, expected_ids in zip(actual.T, expected.T, strict=True):
            id_pairs = set(zip(actual_ids, expected_ids, strict=True))
            assert len(id_pairs) == len(set(actual_ids)) == len(set(expected_ids))

    return assert_partition
