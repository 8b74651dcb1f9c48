"""A model with valid checksums and inconsistent content is refused, or scores normally. It never crashes or hangs."""

import io
import json
import shutil
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from corrupt_models import FIXTURES
from processes import FAST_SETTINGS, run_command

import leaffold
from leaffold import LeaffoldError
from leaffold.core import serialization
from leaffold.core.features.linear import LinearScores
from leaffold.core.model_validation import validate_model
from leaffold.core.trees.forest import Forest
from leaffold.demo import products

DRIVER = Path(__file__).parents[1] / "corrupt_models.py"
MODEL_NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/model"))


@pytest.mark.parametrize("family", ["plain", "catboost", pytest.param("language", marks=pytest.mark.slow)])
def test_corrupted_model_is_refused_or_scores_normally(family):
    for module in {"catboost": ["catboost"], "language": ["onnxruntime", "torch", "transformers"]}.get(family, []):
        pytest.importorskip(module)
    prefixes = ("catboost", "language")
    names = [
        name for name in MODEL_NAMES if name.startswith(family) or (family == "plain" and not name.startswith(prefixes))
    ]
    # In a process of its own, since the faults under test are segmentation faults and endless native loops.
    counts = json.loads(run_command([sys.executable, DRIVER, "0", "80", *names]).splitlines()[-1])
    assert counts["refused"] > 0
    assert counts["scored"] > 0


@pytest.mark.parametrize(
    ("field", "edit", "message"),
    [
        ("edges", lambda array: np.full_like(array, 2**30), "'one_hot': edges"),
        ("idf", lambda array: array[:1], r"'tfidf': idf has shape \(1,\)"),
        ("idf", lambda array: array.astype(np.int8), "'tfidf': idf has dtype int8"),
        ("children", lambda array: np.where(array == array.max(), 0, array), "'forest': children"),
    ],
)
def test_load_names_the_inconsistent_field(tmp_path, field, edit, message):
    model = leaffold.load(FIXTURES / "binary/model")
    generators = model.fitted.featurizer.generators
    maps = next(generator.maps for generator in generators if isinstance(generator, LinearScores))
    part = next(part for part in [*maps, model.fitted.head.forest] if hasattr(part, field))
    setattr(part, field, edit(getattr(part, field)))
    model.save(tmp_path / "model")
    with pytest.raises(LeaffoldError, match=f"Cannot open the model at .* inconsistent {message}"):
        leaffold.load(tmp_path / "model")


def test_every_stored_field_name_in_the_fixtures_is_accepted():
    """Unlike loading the models, this needs no optional dependency."""

    def check_node(node):
        if node.keys() == {"kind", "fields"}:
            assert set(node["fields"]) <= set(serialization.get_stored_names(node["kind"])), node["kind"]
        return node

    for name in MODEL_NAMES:
        json.loads((FIXTURES / name / "model/model.json").read_text(), object_hook=check_node)


def test_node_with_two_parents_is_refused():
    children = np.array([[1, 2], [-1, -1], [-1, -1]])
    zeros = np.zeros(3)
    forest = Forest.from_trees(np.array([3]), children, zeros, zeros, zeros, zeros[:, None], zeros[:1])
    validate_model(forest)
    with pytest.raises(LeaffoldError, match="no parent, or with two"):
        validate_model(replace(forest, children=np.array([[1, 1], [1, 1], [2, 2]], np.int32)))


def test_tree_with_more_leaves_than_int16_holds_has_valid_leaf_markers():
    node_count = 2**17 - 1
    children = np.arange(node_count)[:, None] * 2 + [1, 2]
    children[node_count // 2 :] = -1
    zeros = np.zeros(node_count)
    forest = Forest.from_trees(
        np.array([node_count]), children, zeros, zeros, zeros, np.ones((node_count, 1)), zeros[:1]
    )
    assert (forest._layout.leaf_ids[forest.is_leaf] >= 0).all()  # Otherwise the next call never returns.
    assert forest.predict_margins(np.ones((1, 1), np.float32)).tolist() == [[1]]


def test_corrupted_spark_stage_is_refused(spark, tmp_path):
    from leaffold.ml import TextScorerModel

    stages = sorted((FIXTURES / "spark_pipeline/pipeline/stages").iterdir())
    directory = shutil.copytree(next(path for path in stages if "TextScorer" in path.name), tmp_path / "stage")
    content = b"".join(pd.read_parquet(directory / "data").sort_values("start").content)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        featurizer = serialization.deserialize({name: archive.read(name) for name in archive.namelist()})
    scores = next(generator for generator in featurizer.generators if isinstance(generator, LinearScores))
    scores.maps[0].tokenizer.hash_bits = 0
    shutil.rmtree(directory / "data")
    (directory / "data").mkdir()
    pd.DataFrame({"start": [0], "content": [serialization.to_bytes(featurizer)]}).to_parquet(
        directory / "data/0.parquet"
    )
    with pytest.raises(LeaffoldError, match=r"Cannot open the stage .* bits is 0"):
        TextScorerModel.load(str(directory))


@pytest.mark.parametrize(
    ("row_count", "columns", "settings"),
    [
        (4, None, {}),
        (60, None, {"leaves.blocks": [], "text_model.min_df": 1000, "booster.n_estimators": 1}),
        (60, ["description", "clicked"], {"leaves.blocks": [], "head.kind": "linear"}),
        (60, ["price", "clicked"], {"leaves.blocks": [{"library": "lightgbm", "trees": 1}], "head.leaves": "score"}),
    ],
    ids=["four_rows", "no_leaves_no_terms_one_tree", "linear_text_only", "one_leaf_tree"],
)
def test_degenerate_model_loads(spark, tmp_path, row_count, columns, settings):
    table = products(row_count).assign(clicked=np.arange(row_count) % 2)
    table = table[columns or table.columns]
    model = leaffold.fit(table, "clicked", **FAST_SETTINGS | settings)
    model.save(tmp_path / "model")
    actual = leaffold.load(tmp_path / "model").predict(table)
    np.testing.assert_array_equal(np.stack(actual.probability), np.stack(model.predict(table).probability))
