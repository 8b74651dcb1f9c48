"""Models and Spark pipelines that a released version saved must load and give the scores that it gave."""

import io
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import leaffold

FIXTURES = Path(__file__).parent / "fixtures"
MODEL_DIRECTORIES = sorted(path.parent for path in FIXTURES.glob("format-*/*/model"))
PIPELINE_DIRECTORIES = sorted(path.parent for path in FIXTURES.glob("format-*/*/pipeline"))
REQUIRED_MODULES = {"catboost": ["catboost"], "language": ["onnxruntime", "torch", "transformers"]}
# These kinds occur only in a fit's checkpoints, which a later version recomputes.
CHECKPOINT_KIND = re.compile("stage_|language_training")


def get_case_id(directory):
    return str(directory.relative_to(FIXTURES))


def read_rows(directory):
    case_rows = directory / "rows.parquet"
    return pd.read_parquet(case_rows if case_rows.exists() else directory.parent / "rows.parquet")


def assert_columns_match(actual, expected, tolerance=1e-5):
    for name, expected_column in expected.items():
        assert list(actual[name].isna()) == list(expected_column.isna()), name
        actual_values = np.array(actual[name].dropna().tolist())
        expected_values = np.array(expected_column.dropna().tolist())
        if expected_values.dtype.kind == "f":
            np.testing.assert_allclose(
                actual_values, expected_values, rtol=tolerance, atol=tolerance / 10, err_msg=name
            )
        else:
            np.testing.assert_array_equal(actual_values, expected_values, err_msg=name)


@pytest.mark.parametrize("directory", MODEL_DIRECTORIES, ids=get_case_id)
@pytest.mark.parametrize("method", ["predict", "transform"])
def test_released_model_gives_its_saved_scores(directory, method):
    family = directory.name.partition("_")[0]
    for module in REQUIRED_MODULES.get(family, []):
        pytest.importorskip(module)
    actual = getattr(leaffold.load(directory / "model"), method)(read_rows(directory))
    # A transformer's float32 sums depend on the processor's instruction set.
    tolerance = 1e-3 if family == "language" else 1e-5
    assert_columns_match(actual, pd.read_parquet(directory / f"{method}.parquet"), tolerance)


@pytest.mark.parametrize("directory", PIPELINE_DIRECTORIES, ids=get_case_id)
def test_released_spark_pipeline_gives_its_saved_scores(spark, directory):
    from pyspark.ml import PipelineModel

    pipeline = PipelineModel.load(str(directory / "pipeline"))
    actual = pipeline.transform(spark.read.parquet(str(directory / "rows.parquet"))).toPandas()
    for name in ("leaves", "probability", "rawPrediction"):
        actual[name] = [vector.toArray() for vector in actual[name]]
    assert_columns_match(actual, pd.read_parquet(directory / "transform.parquet"))


def read_structures():
    for directory in MODEL_DIRECTORIES:
        yield (directory / "model" / "model.json").read_text()
    for stage_data in FIXTURES.glob("format-*/*/pipeline/stages/*/data"):
        content = b"".join(pd.read_parquet(stage_data).sort_values("start").content)
        yield json.dumps(json.loads(zipfile.ZipFile(io.BytesIO(content)).read("model.json")))


def test_every_serializable_kind_has_a_fixture():
    sources = "".join(path.read_text() for path in Path(leaffold.__file__).parent.rglob("*.py"))
    declared_kinds = set(re.findall(r'^@serializable\(\s*"(\w+)"', sources, re.MULTILINE))
    fixture_kinds = set(re.findall(r'"kind": "(\w+)", "fields"', "".join(read_structures())))
    assert {kind for kind in declared_kinds if not CHECKPOINT_KIND.match(kind)} == fixture_kinds
