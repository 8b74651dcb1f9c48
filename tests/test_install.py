"""Installs as users make them, in new environments outside the checkout."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from processes import FAST_JVM_START, FAST_OPTIONS, ROOT, build_environment, run_command

import leaffold
from leaffold.demo import products

pytestmark = pytest.mark.slow
UV = [sys.executable, "-m", "uv", "--quiet"]

SPARK_PROGRAM = """
import leaffold
from leaffold.spark.cluster.session import get_session
leaffold.load("fit/model").predict(get_session().read.parquet("products.parquet")).write.parquet("spark_scores")
"""
PANDAS_PROGRAM = """
import importlib.util, sys, leaffold, pandas
assert not importlib.util.find_spec("pyspark") and leaffold.__file__.startswith(sys.prefix)
leaffold.load("fit/model").predict(pandas.read_parquet("products.parquet")).to_parquet("pandas_scores")
"""
SCORING_PROGRAM = """
import sys, leaffold, pandas
assert leaffold.__file__.startswith(sys.argv[1])
rows = pandas.read_parquet(sys.argv[2] + "/rows.parquet")
leaffold.load(sys.argv[2] + "/binary/model").predict(rows).to_parquet("scores")
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_fits_with_the_spark_extra_and_scores_without_it(tmp_path, source):
    pytest.importorskip("uv")
    if source == "wheel":
        run_command([*UV, "build", "--wheel", "--out-dir", tmp_path, ROOT])
    url = next(tmp_path.glob("*.whl")).as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
    for name, extra in {"fitting": "[spark]", "scoring": ""}.items():
        run_command([*UV, "venv", "--python", sys.executable, tmp_path / name])
        run_command([*UV, "pip", "install", "--python", tmp_path / name / "bin/python", f"leaffold{extra} @ {url}"])

    products(600).to_parquet(tmp_path / "products.parquet")
    process_options = {"cwd": tmp_path, "env": build_environment(JAVA_TOOL_OPTIONS=FAST_JVM_START)}
    job = ["fit", "--data", "products.parquet", "--label", "clicked", *FAST_OPTIONS, "--out"]
    run_command(["fitting/bin/leaffold", *job, "fit"], **process_options)
    run_command(["fitting/bin/python", "-c", SPARK_PROGRAM], **process_options)
    run_command(["scoring/bin/python", "-c", PANDAS_PROGRAM], **process_options)
    scores = [pd.read_parquet(tmp_path / f"{name}_scores").sort_values("product_id") for name in ("spark", "pandas")]
    np.testing.assert_allclose(*(np.stack(frame.probability) for frame in scores), atol=1e-5)
    assert "'spark' extra" in run_command(["scoring/bin/leaffold", *job, "other"], expected_code=1, **process_options)


@pytest.mark.parametrize("form", ["zip", "read-only"])
def test_kernels_compile_without_a_writable_cache(tmp_path, form):
    """Root ignores permissions, so regular files block the paths of Numba's cache directories."""
    package = shutil.copytree(
        Path(leaffold.__file__).parent, tmp_path / "site/leaffold", ignore=shutil.ignore_patterns("__pycache__")
    )
    if form == "zip":
        with zipfile.ZipFile(python_path := tmp_path / "leaffold.zip", "w") as archive:
            for file in package.rglob("*.*"):
                archive.write(file, file.relative_to(package.parent))
    else:
        python_path = package.parent
        for directory, _, _ in os.walk(package):
            Path(directory, "__pycache__").touch()
    fixtures = ROOT / "tests/fixtures/format-1"
    environment = build_environment(
        PYTHONPATH=python_path, HOME=os.devnull, XDG_CACHE_HOME=os.devnull, NUMBA_CACHE_DIR=""
    )
    run_command([sys.executable, "-c", SCORING_PROGRAM, python_path, fixtures], cwd=tmp_path, env=environment)
    actual = pd.read_parquet(tmp_path / "scores")
    expected = pd.read_parquet(fixtures / "binary/predict.parquet")
    np.testing.assert_allclose(np.stack(actual.probability), np.stack(expected.probability), atol=1e-5)
