"""Above 30 classes, only the columns that the base margin covers are withheld from the trees."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from core_fits import NO_LEAVES, create_pipeline

from leaffold.core.features.base import describe_scores
from leaffold.core.leaves.leaf_set import create_empty_leaf_set

CLASS_COUNT = 31
SETTINGS = {"label": "y", "text": "text", "numeric": "x", "booster": {"n_estimators": 8, "learning_rate": 0.3}}
SETTINGS |= NO_LEAVES | {"head.select": False}


def make_table(row_count=930):
    """Return a table in which only `vector` predicts the label."""
    random = np.random.default_rng(0)
    labels = np.arange(row_count) % CLASS_COUNT
    vectors = np.eye(CLASS_COUNT)[labels] + random.normal(size=(row_count, CLASS_COUNT)) / 100
    texts = [f"w{first} w{second}" for first, second in random.integers(50, size=(row_count, 2))]
    return pd.DataFrame({"y": labels, "vector": list(vectors), "text": texts, "x": random.normal(size=row_count)})


@pytest.mark.parametrize("joint", [True, False])
@pytest.mark.parametrize("mode", ["svd", "embeddings", "frozen"])
def test_vector_features_reach_the_head(mode, joint):
    settings = SETTINGS | {"language_model.mode": mode, "text_model.joint": joint}
    pipeline = create_pipeline(make_table(), roles={"vector": "vector"}, **settings)
    table, text_result = pipeline.run_text_stage()
    metrics = pipeline.run_head_stage(table, text_result, create_empty_leaf_set()).metrics
    assert metrics["holdout"]["accuracy"] > 0.9
    assert metrics["holdout_without_text"]["accuracy"] > 0.9
    assert ("text_score_0" in metrics["head_columns"]) != joint


def test_fine_tuned_scores_reach_the_head():
    pipeline = create_pipeline(make_table(), **SETTINGS)
    table, text_result = pipeline.run_text_stage()
    target = text_result.featurizer.target
    specs = describe_scores("text_lm", ["text"], target, from_text=True, in_joint=False)
    perfect_scores = target.to_expected_scores(target.encode(table[target.column]))
    for spec, scores in zip(specs, perfect_scores.T, strict=True):
        table = table.append_column(spec.name, pa.array(scores))
    text_result.featurizer = replace(text_result.featurizer, features=text_result.featurizer.features + specs)
    metrics = pipeline.run_head_stage(table, text_result, create_empty_leaf_set()).metrics
    assert metrics["holdout"]["accuracy"] > 0.9
    assert metrics["holdout_without_text"]["accuracy"] < 0.2
