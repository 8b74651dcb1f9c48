"""`explain` for Spark DataFrames."""

import json

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_schema

from leaffold.core.fitted_model import FittedModel
from leaffold.core.inspection.explanations import CONTRIBUTIONS, MARGIN, WORDS, Explainer
from leaffold.spark.execution.udf import OutputColumn, apply_udf
from leaffold.spark.scoring.predictions import match_input_columns, predict


def explain(model: FittedModel, df: DataFrame) -> DataFrame:
    """Implement `Model.explain`. The UDF returns an array and a JSON string, which Spark converts to structs."""
    explainer = Explainer(model)
    source_names = match_input_columns(model.featurizer, df, model.inputs, [*model.outputs, *explainer.output_types])
    contributions_column = explainer.output_names[CONTRIBUTIONS]
    outputs = {
        explainer.output_names[MARGIN]: OutputColumn(T.DoubleType()),
        contributions_column: OutputColumn(T.DoubleType(), len(explainer.feature_names)),
    }
    fields = [
        F.expr(f"{contributions_column}[{index}]").alias(name) for index, name in enumerate(explainer.feature_names)
    ]
    struct_columns = {contributions_column: F.struct(*fields)}
    if words_column := explainer.output_names.get(WORDS):
        outputs[words_column] = OutputColumn(T.StringType())
        words_schema = from_arrow_schema(pa.schema(explainer.output_types[words_column]))
        struct_columns[words_column] = F.from_json(words_column, words_schema)
    explained = apply_udf(predict(model, df), model, _explain_batch, model.inputs, outputs, source_names)
    return explained.withColumns(struct_columns)


def _explain_batch(model: FittedModel, table: pa.Table) -> dict[str, np.ndarray]:
    explainer = Explainer(model)
    arrays = explainer.explain(table)
    if WORDS in arrays:
        arrays[WORDS] = np.array([json.dumps(words) for words in arrays[WORDS]], object)
    return {column_name: arrays[key] for key, column_name in explainer.output_names.items()}
