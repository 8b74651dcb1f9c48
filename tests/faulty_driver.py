"""Spark jobs for test_faults.py, which kill one of their processes at a given point."""

import json
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
from processes import FAST_SETTINGS, find_descendants, wait_until
from pyspark.sql import functions as F

import leaffold
from leaffold.cli import main
from leaffold.demo import products
from leaffold.io.storage import Location
from leaffold.log import log
from leaffold.spark.cluster.allocation import Cluster
from leaffold.spark.cluster.failures import translate_spark_errors
from leaffold.spark.cluster.session import get_session
from leaffold.spark.cluster.timeouts import count_live_slots
from leaffold.spark.execution.barrier import collect_result, run_on_workers

MESSAGE_BY_STAGE = {
    "read": "Reading",
    "text": "Folds",
    "leaves": "Fitting the leaf",
    "table": "Writing",
    "head": "Training",
}


class MessageTrigger(logging.Handler):
    def __init__(self, prefix, action):
        super().__init__()
        self.prefix = prefix
        self.action = action

    def emit(self, record):
        if record.getMessage().startswith(self.prefix):
            log.removeHandler(self)
            self.action()


def run_with_executor_failures():
    """Writes outcomes.json: per stage, the error if any, its delay, and the final model's largest score difference."""
    spark = get_session()
    outcomes = {}
    kill_times = []
    tracker = spark.sparkContext.statusTracker()
    new_rows = products(200, seed=9)
    df = spark.read.parquet("products.parquet")

    def fit_and_score(out):
        wait_until(lambda: count_live_slots(spark) == 2)
        return np.stack(leaffold.fit(df, "clicked", out=out, workers=2, **FAST_SETTINGS).predict(new_rows).probability)

    def schedule_executor_kill(in_second_step):
        """The text and head stages first shuffle, and then train."""
        first_job_id = max(tracker.getJobIdsForGroup()) + (2 if in_second_step else 1)

        def is_running():
            jobs = [tracker.getJobInfo(job) for job in tracker.getActiveJobsIds() if job >= first_job_id]
            return any(job.status == "RUNNING" for job in jobs if job)

        def kill():
            executor = find_descendants(os.getppid(), "CoarseGrainedExecutorBackend")[0]
            wait_until(is_running)
            if in_second_step:
                time.sleep(0.3)
            os.kill(executor, signal.SIGKILL)
            kill_times.append(time.monotonic())

        threading.Thread(target=kill, daemon=True).start()

    def record_outcome(action):
        kill_times.clear()
        try:
            return {"result": action(), "error": None, "killed": len(kill_times)}
        except leaffold.LeaffoldError as error:
            print(error, flush=True)
            return {"error": str(error), "seconds": time.monotonic() - kill_times[0], "killed": len(kill_times)}

    expected = fit_and_score("clean")
    for stage, message in MESSAGE_BY_STAGE.items():
        log.addHandler(
            MessageTrigger(
                message, lambda stage=stage: schedule_executor_kill(in_second_step=stage in ("text", "head"))
            )
        )
        outcome = record_outcome(lambda stage=stage: fit_and_score(stage))
        outcome["had_model"] = Path(stage, "model/manifest.json").exists()
        scores = fit_and_score(stage) if outcome["error"] else outcome.pop("result")
        outcomes[stage] = outcome | {"max_difference": float(np.abs(scores - expected).max())}

    for target in ("python", "executor"):

        def kill_worker_one(table, communicator, target=target):
            communicator.allreduce_sum([1])
            if communicator.rank == 1:
                daemon = os.getppid()
                executor = int(os.popen(f"ps -o ppid= -p {daemon}").read())
                os.kill(os.getpid() if target == "python" else executor, signal.SIGKILL)
                time.sleep(600)
            return None, communicator.allreduce_sum([1])

        def run_collective_stage(kill_worker_one=kill_worker_one):
            with translate_spark_errors():
                allocation = Cluster.from_session(spark).allocate_workers(2, useful_workers=2)
                kill_times.append(time.monotonic())
                collect_result(run_on_workers(spark.range(10), kill_worker_one, allocation, F.col("id"), []))

        outcomes[target] = record_outcome(run_collective_stage)
    Path("outcomes.json").write_text(json.dumps(outcomes))


def run_with_driver_failure(trigger, *arguments):
    """Run `leaffold`, and kill it at the log message, file write or file move that starts with `trigger`."""

    def kill_process_group():
        os.killpg(0, signal.SIGKILL)

    def add_kill_trigger(method):
        def call(file, *method_arguments):
            if f"{method.__name__} {file.path.rpartition('/new/')[2]}".startswith(trigger):
                kill_process_group()
            return method(file, *method_arguments)

        return call

    log.addHandler(MessageTrigger(trigger, kill_process_group))
    Location.write = add_kill_trigger(Location.write)
    Location.move_to = add_kill_trigger(Location.move_to)
    main(arguments)


if __name__ == "__main__":
    {"executors": run_with_executor_failures, "driver": run_with_driver_failure}[sys.argv[1]](*sys.argv[2:])
