"""The fit, from top to bottom. Subclasses say only where each stage runs: on Spark, or in this process."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from leaffold import __version__
from leaffold.config import Config
from leaffold.core.fitted_model import FittedModel
from leaffold.core.inspection.report_samples import ReportSamples
from leaffold.core.leaves.leaf_set import LeafSet
from leaffold.core.metrics_schema import FitMetrics
from leaffold.core.stages.head import HeadStageResult
from leaffold.core.stages.text import TextStageResult
from leaffold.core.tasks.target import Target


@dataclass
class TableSummary:
    """What is known about the input before training. `ignored` has the reason for each column that was left out."""

    roles: dict[str, str]
    ignored: dict[str, str]
    target: Target
    row_count: int
    unlabelled_count: int


@dataclass
class FitResult:
    """`samples` quote the data, so they are for the report only and are not saved with the model."""

    model: FittedModel
    samples: ReportSamples


class FitPipeline[Table](ABC):
    """`Table` is the type that holds the rows between the stages."""

    def __init__(self, config: Config, summary: TableSummary):
        self.config = config
        self.summary = summary

    def fit(self) -> FitResult:
        table, text = self.run_text_stage()
        leaves = self.run_leaf_stage(table, text)
        head = self.run_head_stage(table, text, leaves)
        metrics = self._build_metrics(text, leaves, head)
        model = FittedModel(text.featurizer, leaves, head.head, metrics, head.entity_effects)
        return FitResult(model, ReportSamples(text.samples, head.holdout_sample))

    @abstractmethod
    def run_text_stage(self) -> tuple[Table, TextStageResult]:
        """Set the holdout aside, assign the folds, and add every row's out-of-fold features."""

    @abstractmethod
    def run_leaf_stage(self, table: Table, text: TextStageResult) -> LeafSet:
        """Fit the leaf ensembles on a bounded sample of the training rows."""

    @abstractmethod
    def run_head_stage(self, table: Table, text: TextStageResult, leaves: LeafSet) -> HeadStageResult:
        """Train the head, and measure it on the holdout."""

    def _build_metrics(self, text: TextStageResult, leaves: LeafSet, head: HeadStageResult) -> FitMetrics:
        summary = self.summary
        folds = text.featurizer.folds
        assert folds.entities
        return {
            "leaffold": __version__,
            "task": summary.target.task_name,
            "classes": summary.target.classes,
            "roles": summary.roles,
            "ignored": summary.ignored,
            "warnings": text.warnings,
            "holdout_scope": folds.holdout_scope,
            "entity_columns": folds.entities.texts[:1] or list(folds.entities.feature_roles),
            **head.metrics,
            **text.metrics,
            "importance": {**head.metrics["importance"], "joint": text.samples.joint_importance},
            "rows": {
                "train": text.training_row_count,
                "holdout": text.holdout_row_count,
                "unlabelled": summary.unlabelled_count,
            },
            "weight": self.config.weight,
            "folds": {"scheme": folds.scheme, "count": folds.fold_count, "refit": folds.refit},
            "leaves": {"mode": leaves.mode, "trees": leaves.tree_counts},
        }
