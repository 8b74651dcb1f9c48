"""The fit on one worker in this process, without Spark. Tests and benchmarks use it; it is not public API."""

import pyarrow as pa
import pyarrow.compute as pc

from leaffold.config import Config
from leaffold.core.data.shard import FOLD, ROW_KEY, SAMPLE_KEY, WEIGHT
from leaffold.core.leaves.leaf_set import LeafSet, create_empty_leaf_set
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.stages.head import HeadStageResult, run_head_stage
from leaffold.core.stages.leaves import fit_leaf_set, plan_leaf_sample, resolve_leaf_mode
from leaffold.core.stages.text import TextStageResult, run_text_stage
from leaffold.core.tasks.inference import infer_target
from leaffold.io.external_models import load_external_models
from leaffold.pipeline.runner import FitPipeline, TableSummary


class InMemoryPipeline(FitPipeline[pa.Table]):
    """No role is inferred: the config names every column to use, and `roles` adds those it cannot, such as vectors."""

    def __init__(self, table: pa.Table, config: Config, roles: dict[str, str] | None = None, threads: int = 1):
        labels = table[config.label].unique().to_pylist()
        target = infer_target(config.label, config.task, labels, table.num_rows)
        summary = TableSummary(dict(config.given_roles) | (roles or {}), {}, target, table.num_rows, 0)
        super().__init__(config, summary)
        self.table = table
        self.communicator = Communicator(threads=threads)

    def run_text_stage(self) -> tuple[pa.Table, TextStageResult]:
        summary = self.summary
        result, table, features = run_text_stage(
            self.table, summary.roles, summary.target, self.config, self.communicator
        )
        return result.featurizer.append_feature_matrix(table, features), result

    def run_leaf_stage(self, table: pa.Table, text: TextStageResult) -> LeafSet:
        if not self.config.leaves.blocks:
            return create_empty_leaf_set(resolve_leaf_mode(self.config))
        plan = plan_leaf_sample(text.training_row_count, text.featurizer.folds, self.config)
        order = [(name, "ascending") for name in (SAMPLE_KEY, ROW_KEY, self.config.label, WEIGHT)]
        sample = table.filter(pc.field(FOLD) >= plan.first_fold).sort_by(order).slice(0, plan.row_count + 1)
        external_models = load_external_models(self.config.leaves)
        return fit_leaf_set(
            sample, plan.row_count, text.featurizer, self.config, external_models, self.communicator.threads
        )

    def run_head_stage(self, table: pa.Table, text: TextStageResult, leaves: LeafSet) -> HeadStageResult:
        return run_head_stage(table, text.featurizer, leaves, self.config, self.communicator)
