"""Text scores as a pipeline stage. Saved pipelines store this module's path."""

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from leaffold.core.features.featurizer import Featurizer
from leaffold.ml.stage import FittedStage, Stage, mark_added_columns
from leaffold.pipeline.spark_pipeline import SparkPipeline
from leaffold.spark.execution.udf import OutputColumn, apply_udf
from leaffold.spark.scoring.predictions import match_input_columns


class TextScorerModel(FittedStage):
    """A fitted `TextScorer`. `transform` adds `<text column>_score` and the other generated features.

    A training row is scored by a model that did not learn from it, so later stages can train on the output. With
    `time`, the scores of the first block of training rows are null.
    """

    fitted: Featurizer

    @property
    def outputCols(self) -> list[str]:
        """The names of the float columns that `transform` adds."""
        return [feature.name for feature in self.fitted.features]

    def _transform(self, dataset: DataFrame) -> DataFrame:
        inputs = self.fitted.get_routing_inputs(dataset.columns)
        source_names = match_input_columns(self.fitted, dataset, inputs, self.outputCols)
        outputs = dict.fromkeys(self.outputCols, OutputColumn(T.FloatType()))
        scored = apply_udf(dataset, self.fitted, _compute_features, inputs, outputs, source_names)
        return mark_added_columns(scored, outputs)


class TextScorer(Stage):
    """An estimator that runs the first stage of a fit: the folds, the text scores and the other generated features.

    The features are cross-fitted, so those of a training row do not depend on its label.

    Args:
        labelCol: The column to predict. `label` is accepted too.
        conf: A config, as a mapping or as the path of a YAML or JSON file.
        **params: Config keys, with `_` for the dot, such as `folds_count`. They outrank `conf`.

    Returns:
        From `fit`, a `TextScorerModel`.
    """

    _model_class = TextScorerModel

    def _run_pipeline(self, pipeline: SparkPipeline) -> Featurizer:
        _, text = pipeline.run_text_stage()
        return text.featurizer


def _compute_features(featurizer: Featurizer, table: pa.Table) -> dict[str, np.ndarray]:
    table = featurizer.add_out_of_fold_features(featurizer.schema.normalize_table(table))
    return {feature.name: table[feature.name].to_numpy() for feature in featurizer.features}
