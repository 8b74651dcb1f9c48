"""The stages of a fit on Spark, with checkpoints that let a rerun skip the finished ones."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame

from leaffold import __version__
from leaffold.config import Config
from leaffold.core.heads.registry import get_worker_packages
from leaffold.core.leaves.leaf_set import LeafSet
from leaffold.core.stages.head import HeadStageResult
from leaffold.core.stages.text import TextStageResult
from leaffold.io.output_directory import MODEL_STAGE, OutputDirectory
from leaffold.log import log
from leaffold.pipeline import head_stage, leaf_stage, text_stage
from leaffold.pipeline.checkpoints import CheckpointStore, DirectoryCheckpointStore, hash_files
from leaffold.pipeline.language.stage import LanguageModelStage, load_language_stage
from leaffold.pipeline.profile import TableProfile, profile_table
from leaffold.pipeline.runner import FitPipeline
from leaffold.pipeline.summary import format_count, log_holdout, log_profile
from leaffold.pipeline.timing import StageTimer
from leaffold.spark.cluster.allocation import Cluster, WorkerAllocation
from leaffold.spark.execution.barrier import collect_result


class SparkPipeline(FitPipeline[DataFrame]):
    """Create it with `create_spark_pipeline`."""

    def __init__(
        self,
        config: Config,
        profile: TableProfile,
        cluster: Cluster,
        checkpoints: CheckpointStore,
        timer: StageTimer,
        language: LanguageModelStage | None,
        csv_conventions: Mapping[str, str],
    ):
        super().__init__(config, profile)
        self.profile = profile
        self.cluster = cluster
        self.checkpoints = checkpoints
        self.timer = timer
        self.language = language
        self.csv_conventions = csv_conventions

    def run_text_stage(self) -> tuple[DataFrame, TextStageResult]:
        head_only_keys = set(type(self.config.head).model_fields) - {"extras", "categories"}
        fingerprint = self._compute_fingerprint(exclude={"leaves": True, "booster": True, "head": head_only_keys})
        language = self.language
        language_metrics = language.describe(self.profile, fingerprint) if language else None
        if result := self._load_result("text", fingerprint):
            output = self.checkpoints.load_table("text")
        else:
            profile = language.prepare_input(self.profile, self.cluster) if language else self.profile
            useful_workers = text_stage.estimate_useful_workers(profile, self.cluster)
            allocation = self.cluster.allocate_workers(self.config.workers, useful_workers)
            with self.timer.measure("text", f"Folds and text scores, on {_describe_allocation(allocation)}"):
                plan = text_stage.plan_text_stage(profile, self.config, allocation)
                output = self.checkpoints.save_table("text", plan)
                result = collect_result(output)
                self.checkpoints.save_result("text", fingerprint, result)
        schema = result.featurizer.schema.with_csv_conventions(self.csv_conventions)
        result.featurizer = replace(result.featurizer, schema=schema)
        for warning in result.warnings:
            log.warning(warning)
        table = text_stage.expand_feature_columns(output, result.featurizer)
        if language:
            result.metrics["language_model"] = language_metrics
            table, result.featurizer = language.add_to_featurizer(table, result.featurizer, fingerprint, self.cluster)
        return table, result

    def run_leaf_stage(self, table: DataFrame, text: TextStageResult) -> LeafSet:
        fingerprint = self._compute_leaves_fingerprint()
        if leaves := self._load_result("leaves", fingerprint):
            return leaves
        with self.timer.measure("leaves_fit", "Fitting the leaf ensembles"):
            leaves = leaf_stage.fit_leaves(table, text, self.config)
        if self.checkpoints.keeps_files:
            with self.timer.measure("leaves_emit", "Writing the feature table"):
                self.checkpoints.write_output("features", leaf_stage.build_feature_table(table, leaves))
        self.checkpoints.save_result("leaves", fingerprint, leaves)
        return leaves

    def run_head_stage(self, table: DataFrame, text: TextStageResult, leaves: LeafSet) -> HeadStageResult:
        config = self.config
        useful_workers = head_stage.estimate_useful_workers(self.profile.row_count, config, self.cluster)
        allocation = self.cluster.allocate_workers(config.workers, useful_workers)
        with self.timer.measure(
            "train", f"Training the {config.head.kind} head, on {_describe_allocation(allocation)}"
        ):
            result = head_stage.train_on_workers(
                table, text.featurizer, leaves, config, allocation, is_in_files=self.checkpoints.keeps_files
            )
        log_holdout(result.metrics, text.featurizer.folds.holdout_scope)
        return result

    def commit_outputs(self, finished: bool) -> None:
        """Move the written outputs into place. The fingerprints decide which earlier outputs are still valid."""
        fingerprints = {MODEL_STAGE: self._compute_fingerprint(exclude={})}
        if not finished:
            fingerprints["leaves"] = self._compute_leaves_fingerprint()
        self.checkpoints.commit(finished=finished, fingerprints=fingerprints)

    def _load_result(self, stage: str, fingerprint: str) -> Any:
        if result := self.checkpoints.load_result(stage, fingerprint):
            log.info(f"The {stage} stage has finished before, for this data and config")
        return result

    def _compute_leaves_fingerprint(self) -> str:
        external_models = hash_files(block.model for block in self.config.leaves.blocks)
        return self._compute_fingerprint(exclude={"booster": True}) + external_models

    def _compute_fingerprint(self, exclude: dict[str, Any]) -> str:
        """Return a hash of everything that a stage's result depends on, which is all but the config keys `exclude`."""
        settings = self.config.model_dump_json(exclude=exclude) + (self.language.digest if self.language else "")
        return hashlib.sha256(f"{__version__}{self.profile.digest}{self.profile.roles}{settings}".encode()).hexdigest()


def create_spark_pipeline(
    df: DataFrame,
    config: Config,
    output_directory: OutputDirectory | None = None,
    csv_conventions: Mapping[str, str] | None = None,
) -> SparkPipeline:
    """Load any language model, check the workers and profile the table, so that bad input fails before training."""
    spark = df.sparkSession
    timer = StageTimer()
    checkpoints = DirectoryCheckpointStore(spark, output_directory) if output_directory else CheckpointStore()
    language = load_language_stage(spark, config.language_model, checkpoints, output_directory, timer)
    with timer.measure("read", "Reading the table"):
        language_packages = language.packages if language else []
        cluster = Cluster.from_session(spark, language_packages + get_worker_packages(config))
        profile = profile_table(df, config)
        log_profile(profile)
        cluster.estimate_memory(profile.row_count, len(profile.table.columns), profile.text_bytes)
    return SparkPipeline(config, profile, cluster, checkpoints, timer, language, csv_conventions or {})


def _describe_allocation(allocation: WorkerAllocation) -> str:
    workers = format_count(allocation.workers, "worker")
    return f"{workers}, spilling to disk" if allocation.spills else workers
