import math
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from processes import wait_until

from leaffold import LeaffoldError, __version__
from leaffold.pipeline.text_stage import estimate_useful_workers
from leaffold.spark.cluster.allocation import Cluster, WorkerAllocation
from leaffold.spark.cluster.probe import find_barrier_error, validate_reports, validate_workers
from leaffold.spark.cluster.settings import parse_mebibytes
from leaffold.spark.cluster.timeouts import TIMEOUT_SETTING

GIB = 2**30


def test_a_local_master_is_measured_without_a_job(spark):
    spark.sparkContext.setJobGroup("sizing", "")
    cluster = Cluster.from_session(spark)
    cluster.estimate_memory(row_count=1000, column_count=5, text_bytes=10**5)
    allocations = [cluster.allocate_workers(None, useful_workers) for useful_workers in (0.1, 1.5, 100)]
    spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)
    assert allocations == [WorkerAllocation(1, 2), WorkerAllocation(2, 1), WorkerAllocation(2, 1)]
    assert spark.sparkContext.statusTracker().getJobIdsForGroup("sizing") == []


@pytest.mark.parametrize(
    ("local_cores", "text_count", "row_count", "expected"),
    [(2, 1, 20_000, 1), (32, 1, 20_000, 6), (32, 30, 20_000, 1), (None, 30, 20_000, 6), (2, 2, 450_000, 5)],
)
def test_long_texts_get_further_workers_only_where_threads_would_leave_cores_idle(
    local_cores, text_count, row_count, expected
):
    roles = {f"text{index}": "text" for index in range(text_count)}
    profile = SimpleNamespace(roles=roles, row_count=row_count, text_bytes=120 * 2**20)
    assert math.ceil(estimate_useful_workers(profile, Cluster(None, 32, local_cores, 1, GIB))) == expected


def test_more_workers_than_slots_are_refused_at_once(spark):
    with pytest.raises(LeaffoldError, match="workers is 3, but the cluster has 2 task slots"):
        Cluster.from_session(spark).allocate_workers(3, 1)


def test_a_memory_shortage_is_a_warning_and_a_severe_one_an_error(spark, capsys):
    cluster = Cluster(spark, 2, 2, machines=1, memory=GIB)
    cluster.estimate_memory(row_count=10**5, column_count=5, text_bytes=GIB // 100)
    assert not cluster.allocate_workers(None, 1).spills
    cluster.estimate_memory(row_count=10**5, column_count=5, text_bytes=GIB)
    assert cluster.allocate_workers(None, 1).spills
    assert capsys.readouterr().err == ""
    cluster.estimate_memory(row_count=5 * 10**6, column_count=5, text_bytes=0)
    assert "the workers have 1.0 GiB" in capsys.readouterr().err
    with pytest.raises(LeaffoldError, match="larger or more machines"):
        cluster.estimate_memory(row_count=10**9, column_count=5, text_bytes=0)


def test_without_barrier_stages_one_worker_must_hold_the_data(spark, capsys):
    cluster = Cluster(
        spark,
        2,
        None,
        machines=4,
        memory=GIB,
        required_bytes=GIB / 2,
        min_resident_bytes=GIB / 4,
        _barrier_error="No barriers",
    )
    assert cluster.allocate_workers(4, 4) == WorkerAllocation(1)
    assert "No barriers, so this stage runs on one worker" in capsys.readouterr().err
    cluster.required_bytes = cluster.min_resident_bytes = 2 * GIB
    with pytest.raises(LeaffoldError, match=r"No barriers, and the data needs about 2\.0 GiB"):
        cluster.allocate_workers(None, 1)


def test_the_probe_finds_memory_and_names_a_missing_package(spark):
    assert min(validate_workers(spark, 2).values()) > GIB
    with pytest.raises(LeaffoldError, match="cannot import not_installed: No module named"):
        validate_workers(spark, 1, ["not_installed"])
    assert find_barrier_error(spark, 2) is None


@pytest.mark.parametrize(
    ("overrides", "cause"), [({"leaffold": "0.0.1"}, "has leaffold 0.0.1"), ({"xgboost": "2.0"}, "2.0")]
)
def test_version_mismatches_between_workers_are_reported(overrides, cause):
    versions = {"leaffold": __version__, "xgboost": "3.0.0"}
    with pytest.raises(LeaffoldError, match=cause):
        validate_reports([{"host": "a", "versions": versions}, {"host": "b", "versions": versions | overrides}])


def test_sizes_are_parsed_in_sparks_syntax():
    assert [parse_mebibytes(size) for size in ("4g", "512M", "2048", "1gb", "")] == [4096, 512, 2048, 1024, 0]


@pytest.mark.slow
def test_busy_slots_are_reported_as_a_barrier_error(spark):
    context = spark.sparkContext
    with ThreadPoolExecutor(1) as pool:
        pool.submit(context.parallelize([12], 1).foreach, time.sleep)
        wait_until(context.statusTracker().getActiveStageIds)
        spark.conf.set(TIMEOUT_SETTING, "2")
        try:
            assert "2 task slots did not come free together in 2 s" in find_barrier_error(spark, 2)
        finally:
            spark.conf.unset(TIMEOUT_SETTING)
