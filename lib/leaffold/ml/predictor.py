"""The whole model as a pipeline stage, for Spark's evaluators. Saved pipelines store this module's path."""

from pyspark.ml.functions import array_to_vector
from pyspark.ml.param.shared import HasPredictionCol, HasProbabilityCol, HasRawPredictionCol
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from leaffold.core.fitted_model import PREDICTION, PROBABILITY, FittedModel
from leaffold.ml.stage import ADDED_COLUMN_METADATA, FittedStage, Stage
from leaffold.model import Model
from leaffold.pipeline.spark_pipeline import SparkPipeline
from leaffold.spark.names import quote_column
from leaffold.spark.scoring.predictions import match_input_columns, predict

# Keeps the logarithm finite.
_MIN_PROBABILITY = 1e-300


class _OutputParams(HasPredictionCol, HasProbabilityCol, HasRawPredictionCol):
    pass


class LeaffoldModel(FittedStage, _OutputParams):
    """A fitted `Leaffold`.

    `transform` adds `prediction`, which is a double unless the labels are strings. For classification it also adds the
    vectors `probability` and `rawPrediction`, its logarithm. Predictions for the training rows are in sample.
    """

    fitted: FittedModel

    @property
    def model(self) -> Model:
        """The model as `leaffold.fit` returns it: for its metrics, pandas frames, and leaffold's model format."""
        return Model(self.fitted)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        outputs = self._build_output_columns()
        source_names = match_input_columns(self.fitted.featurizer, dataset, self.fitted.inputs, outputs)
        # `predict` always writes `prediction` and `probability`, so an earlier stage's are renamed while it runs.
        temporary_names = {
            name: f"_leaffold_{name}"
            for name in dataset.columns
            if name.lower() in self.fitted.outputs and name not in source_names
        }
        renamed = dataset.toDF(*(temporary_names.get(name, name) for name in dataset.columns))
        input_columns = [
            quote_column(temporary_names[name]).alias(name) if name in temporary_names else quote_column(name)
            for name in dataset.columns
        ]
        output_columns = [column.alias(name, metadata=ADDED_COLUMN_METADATA) for name, column in outputs.items()]
        return predict(self.fitted, renamed).select(*input_columns, *output_columns)

    def _build_output_columns(self) -> dict[str, Column]:
        """Return each output column by name, as an expression over the result of `predict`."""
        target = self.fitted.target
        has_string_labels = target.task.is_classification and isinstance(target.classes[0], str)
        prediction = F.col(PREDICTION) if has_string_labels else F.col(PREDICTION).cast("double")
        outputs = {self.getPredictionCol(): prediction}
        if target.task.is_classification:
            log_probabilities = F.transform(
                PROBABILITY, lambda value: F.log(F.greatest(value, F.lit(_MIN_PROBABILITY)))
            )
            outputs[self.getProbabilityCol()] = array_to_vector(F.col(PROBABILITY))
            outputs[self.getRawPredictionCol()] = array_to_vector(log_probabilities)
        outputs.pop("", None)  # By Spark's convention, an empty name disables a column.
        return outputs


class Leaffold(Stage, _OutputParams):
    """An estimator that runs a whole fit, for classification or regression.

    Its predictions for its training rows are in sample, so no later stage of a pipeline should train on them.

    Args:
        labelCol: The column to predict. `label` is accepted too.
        predictionCol: The name of the prediction column.
        probabilityCol: The name of the probability vector, or "" to omit it.
        rawPredictionCol: The name of the log-probability vector, or "" to omit it.
        conf: A config, as a mapping or as the path of a YAML or JSON file.
        **params: Config keys, with `_` for the dot, such as `booster_max_depth`. They outrank `conf`.

    Returns:
        From `fit`, a `LeaffoldModel`.
    """

    _model_class = LeaffoldModel

    def _run_pipeline(self, pipeline: SparkPipeline) -> FittedModel:
        return pipeline.fit().model
