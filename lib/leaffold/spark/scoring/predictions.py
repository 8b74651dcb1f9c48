"""`predict` and `transform` for Spark DataFrames."""

from collections.abc import Iterable
from functools import partial

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from leaffold.core.data.shard import SEEN_BY_LEAVES
from leaffold.core.features.featurizer import Featurizer
from leaffold.core.fitted_model import EMBEDDING, PREDICTION, PROBABILITY, FittedModel, validate_columns
from leaffold.core.leaves.leaf_set import LeafSet
from leaffold.spark.execution.arrow_map import to_dataframe
from leaffold.spark.execution.udf import OutputColumn, apply_udf, apply_udf_packed, unpack_arrays
from leaffold.spark.names import quote_column
from leaffold.spark.scoring.leaf_output import format_leaf_output


def predict(model: FittedModel, df: DataFrame) -> DataFrame:
    """Implement `Model.predict`. The UDF returns class indices, which Spark maps to the label values."""
    source_names = match_input_columns(model.featurizer, df, model.inputs, model.outputs)
    if not model.target.task.is_classification:
        outputs = {PREDICTION: OutputColumn(T.DoubleType())}
        return apply_udf(df, model, FittedModel.predict, model.inputs, outputs, source_names)
    classes = model.target.classes
    outputs = {PREDICTION: OutputColumn(T.LongType()), PROBABILITY: OutputColumn(T.DoubleType(), len(classes))}
    scored = apply_udf(df, model, FittedModel.predict, model.inputs, outputs, source_names)
    labels = F.array(*map(_to_label_literal, classes))
    return scored.withColumn(PREDICTION, labels[F.col(PREDICTION)])


def transform(model: FittedModel, df: DataFrame, embeddings: bool = False) -> DataFrame:
    """Implement `Model.transform`."""
    inputs = model.get_transform_inputs(df.columns)
    source_names = match_input_columns(model.featurizer, df, inputs)
    passthrough_columns = model.get_passthrough_columns(df.columns)
    outputs = {feature.name: OutputColumn(T.FloatType()) for feature in model.featurizer.features}
    if model.leaves.seen_rows:
        outputs[SEEN_BY_LEAVES] = OutputColumn(T.BooleanType())
    outputs |= get_leaf_outputs(model.leaves)
    if embeddings:
        outputs[EMBEDDING] = OutputColumn(T.FloatType(), model.embedding_head.embedding_width)

    selected = df.select(*map(quote_column, dict.fromkeys(passthrough_columns + source_names)))
    transform_batch = partial(FittedModel.transform, embeddings=embeddings)
    packed = apply_udf_packed(selected, model, transform_batch, inputs, outputs, source_names)
    if model.leaves.seen_rows:
        packed = withhold_leaves(packed, model.leaves)
    packed = packed.select(*map(quote_column, [*passthrough_columns, *outputs]))
    return format_leaf_output(to_dataframe(unpack_arrays(packed, outputs)), model.leaves)


def match_input_columns(
    featurizer: Featurizer, df: DataFrame, input_names: list[str], output_names: Iterable[str] = ()
) -> list[str]:
    """Return the name in `df` of each of `input_names`. Raise if one is missing, or if an output's name is taken."""
    source_names = featurizer.schema.match_columns(df.columns, input_names)
    validate_columns(df.columns, source_names, output_names)
    return source_names


def withhold_leaves(df: DataFrame, leaves: LeafSet) -> DataFrame:
    """Set `leaves.withheld_columns` to null in the rows where `seen_by_leaves` is true."""
    if not leaves.withheld_columns:
        return df
    is_unseen = ~F.col(SEEN_BY_LEAVES)
    return df.withColumns({name: F.when(is_unseen, quote_column(name)) for name in leaves.withheld_columns})


def get_leaf_outputs(leaves: LeafSet) -> dict[str, OutputColumn]:
    return {name: OutputColumn(T.ShortType(), tree_count) for name, tree_count in leaves.tree_counts.items()}


def _to_label_literal(label: bool | int | float | str) -> Column:
    return F.lit(label).cast("long") if type(label) is int else F.lit(label)
