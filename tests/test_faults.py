import json
import signal
import sys

import numpy as np
import pandas as pd
import pytest
from processes import (
    FAST_JVM_START,
    FAST_OPTIONS,
    ROOT,
    TWO_EXECUTORS,
    build_environment,
    build_submit_command,
    create_spark_home,
    run_command,
)

import leaffold
from leaffold import LeaffoldError
from leaffold.demo import products

pytestmark = pytest.mark.slow
DRIVER = ROOT / "tests/faulty_driver.py"


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("faults")
    products(2000).to_parquet(directory / "products.parquet")
    command = build_submit_command("--master", TWO_EXECUTORS, DRIVER, "executors")
    (directory / "log").write_text(
        run_command(command, cwd=directory, env=build_environment(SPARK_HOME=create_spark_home(directory)))
    )
    return json.loads((directory / "outcomes.json").read_text())


@pytest.mark.parametrize("stage", ["read", "text", "leaves", "table", "head"])
def test_a_killed_executor_ends_in_the_same_model_or_a_quick_clear_error(outcomes, stage):
    outcome = outcomes[stage]
    assert outcome["killed"] == 1
    if outcome["error"]:
        assert outcome["seconds"] < 60 and "Run it again" in outcome["error"] and not outcome["had_model"]
    assert outcome["max_difference"] < 1e-6


@pytest.mark.parametrize("victim", ["python", "executor"])
def test_a_kill_during_an_allreduce_does_not_hang_the_other_workers(outcomes, victim):
    assert outcomes[victim]["seconds"] < 60 and "Run it again" in outcomes[victim]["error"]


def test_a_killed_driver_leaves_no_partial_model_and_its_finished_stages_are_skipped(tmp_path):
    (table := products(600)).to_parquet(tmp_path / "products.parquet")

    def run_fit(out, trigger="never"):
        job = ["fit", "--data", "products.parquet", "--label", "clicked", "--out", out, *FAST_OPTIONS]
        expected_code = 0 if trigger == "never" else -signal.SIGKILL
        environment = build_environment(JAVA_TOOL_OPTIONS=FAST_JVM_START)
        return run_command(
            [sys.executable, DRIVER, "driver", trigger, *job], expected_code, cwd=tmp_path, env=environment
        )

    for trigger, skipped_stage_count in [
        ("Fitting the leaf", 0),
        ("Training", 1),
        ("write model/manifest.json", 2),
        ("move_to model/manifest.json", 2),
    ]:
        assert run_fit("killed", trigger).count("has finished before") == skipped_stage_count
        with pytest.raises(LeaffoldError, match="no whole leaffold model"):
            leaffold.load(tmp_path / "killed/model")
    assert "The text stage has finished before" in run_fit("killed")

    run_fit("clean")
    killed, clean = (leaffold.load(tmp_path / out / "model").predict(table) for out in ("killed", "clean"))
    np.testing.assert_array_equal(np.stack(killed.probability), np.stack(clean.probability))
    assert sorted(pd.read_parquet(tmp_path / "killed/features").product_id) == list(table.product_id)
    assert not (tmp_path / "killed/_leaffold_work").exists()
