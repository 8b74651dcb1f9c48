"""A real master and two workers, whose Python has nothing installed."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from processes import (
    FAST_OPTIONS,
    ROOT,
    build_environment,
    build_submit_command,
    find_free_port,
    is_listening,
    run_command,
    start_process,
)

import leaffold
from leaffold.demo import products

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("standalone")
    products(1000).to_parquet(directory / "products.parquet")
    return directory


@pytest.fixture(scope="module")
def submit(directory):
    """Start the cluster, and yield a function that returns the arguments of `run_command` for a job."""
    port = find_free_port()
    environment = build_environment(LEAFFOLD_BUILD=directory / "build", LEAFFOLD_EXTRAS="")
    script = [sys.executable, ROOT / "scripts/standalone.py"]
    subprocess.run([*script, "start", "--port", str(port)], env=environment, check=True)

    def build_process_options(*arguments):
        master = ["--properties-file", "conf/standalone.conf", "--master", f"spark://127.0.0.1:{port}"]
        return {"command": build_submit_command(*master, *arguments), "cwd": directory, "env": environment}

    yield build_process_options
    subprocess.run([*script, "stop"], env=environment, check=True)
    time.sleep(2)
    assert not is_listening(port)


def build_fit_arguments(out):
    job = ["jobs/fit.py", "--data", "products.parquet", "--label", "clicked", "--out", out]
    return [*job, *FAST_OPTIONS, "workers=2"]


def build_conf_options(**settings):
    return [part for key, value in settings.items() for part in ("--conf", f"spark.{key.replace('_', '.')}={value}")]


DRIVER_PYTHON_OPTIONS = build_conf_options(pyspark_python=sys.executable)


def test_fit_and_predict_run_on_libraries_that_are_packed_once(submit, directory):
    fit_output = run_command(**submit(*build_fit_arguments("fit")))
    predict_output = run_command(
        **submit("jobs/predict.py", "--model", "fit/model", "--data", "products.parquet", "--out", "scores")
    )
    assert "Packing" in fit_output and "on 2 workers" in fit_output and "Packing" not in predict_output
    actual = pd.read_parquet(directory / "scores")
    expected = leaffold.load(directory / "fit/model").predict(actual.drop(columns=["prediction", "probability"]))
    assert len(actual) == 1000
    np.testing.assert_allclose(np.stack(actual.probability), np.stack(expected.probability), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (build_conf_options(pyspark_python="python3"), "ships it"),
        (build_conf_options(pyspark_python="/no/python"), "cannot start /no/python"),
        (
            [*DRIVER_PYTHON_OPTIONS, *build_conf_options(executor_memory="500g", leaffold_patience=5)],
            "No executor started",
        ),
    ],
)
def test_an_unusable_cluster_is_reported_before_the_first_stage(submit, directory, options, cause):
    output = run_command(**submit(*options, *build_fit_arguments("refused")), expected_code=1)
    assert cause in output.splitlines()[-1] and "Traceback" not in output and "Folds" not in output
    assert not (directory / "refused").exists()


def test_dynamic_allocation_falls_back_to_one_worker_with_a_warning(submit, directory):
    dynamic = build_conf_options(dynamicAllocation_enabled="true", scheduler_minRegisteredResourcesRatio=0)
    output = run_command(**submit(*DRIVER_PYTHON_OPTIONS, *dynamic, *build_fit_arguments("dynamic")))
    assert "spark.dynamicAllocation.enabled is true, so this stage runs on one worker" in output
    assert leaffold.load(directory / "dynamic/model").classes == [0, 1]


def test_losing_every_machine_fails_within_a_minute(submit, directory):
    """This kills the workers, so it must be the last test."""
    with start_process(**submit(*DRIVER_PYTHON_OPTIONS, *build_fit_arguments("lost"))) as driver:
        assert any(line.startswith("Fitting the leaf") for line in driver.stdout)
        for file in (directory / "build/standalone").glob("worker-*.pid"):
            os.killpg(int(file.read_text()), signal.SIGKILL)
        output = driver.communicate(timeout=60)[0]
    assert driver.returncode == 1 and "Executors were lost" in output
