"""One-hot leaf vectors as a pipeline stage. Saved pipelines store this module's path."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.ml.param.shared import HasOutputCol
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from leaffold.core.data import hashing, values
from leaffold.core.features.featurizer import Featurizer
from leaffold.core.heads.preprocessor import encode_leaves_one_hot
from leaffold.core.leaves.leaf_set import LeafSet
from leaffold.core.serialization import serializable
from leaffold.errors import LeaffoldError
from leaffold.ml.stage import ADDED_COLUMN_METADATA, FittedStage, Stage
from leaffold.pipeline.spark_pipeline import SparkPipeline
from leaffold.spark.execution.arrow_map import ArrowMapPlan, Batches
from leaffold.spark.execution.broadcast import Broadcast
from leaffold.spark.scoring.ml_vectors import to_sparse_vectors
from leaffold.spark.scoring.predictions import match_input_columns

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix


@serializable("leaf_encoding")
@dataclass
class LeafEncoding:
    """The state of a `LeafEncoderModel`.

    `seen` is set only in stages that were saved without `leaves.seen_rows`. It has the trees' training rows' keys.
    """

    featurizer: Featurizer
    leaves: LeafSet
    seen: np.ndarray | None = None

    def get_inputs(self, columns: list[str]) -> list[str]:
        """Return the columns that `encode` reads from a table with `columns`."""
        generated_names = {feature.name for feature in self.featurizer.features}
        names = dict.fromkeys(self.featurizer.get_routing_inputs(columns) + self.leaves.columns)
        return [name for name in names if name not in generated_names]

    def find_seen_rows(self, table: pa.Table) -> np.ndarray:
        """Return a mask of the rows that the trees were trained on. `table` must be normalized."""
        folds = self.featurizer.folds
        if self.seen is None:
            return self.leaves.find_seen_rows(table, folds.time)
        feature_keys = hashing.hash_rows_exactly(table, self.featurizer.schema.roles)
        fold_keys = hashing.hash_rows_exactly(table, folds.key_roles)
        is_seen = np.isin(hashing.mix_keys(feature_keys, fold_keys), self.seen)
        if folds.time:
            is_seen &= values.to_float64(table[folds.time], folds.time) <= self.leaves.boundary
        return is_seen

    def encode(self, table: pa.Table) -> "csr_matrix":
        """Return the [rows, leaves] one-hot matrix."""
        table = self.featurizer.schema.normalize_table(table)
        features = self.featurizer.add_out_of_fold_features(table)
        leaf_ids = self.leaves.predict_leaf_matrix(features, self.find_seen_rows(table))
        leaf_offsets = self.leaves.leaf_offsets
        return encode_leaves_one_hot(leaf_ids, leaf_offsets[:-1], int(leaf_offsets[-1]), 1.0).to_scipy()


class _OutputParams(HasOutputCol):
    def __init__(self) -> None:
        super().__init__()
        self._setDefault(outputCol="leaves")


class LeafEncoderModel(FittedStage, _OutputParams):
    """A fitted `LeafEncoder`. `transform` adds `outputCol`, a sparse vector with a 1 for the row's leaf in each tree.

    In `held_out` mode, the vector is empty for the rows that the trees were trained on.
    """

    fitted: LeafEncoding

    @property
    def numFeatures(self) -> int:
        """The size of the output vector, which is the total number of leaves."""
        return int(self.fitted.leaves.leaf_offsets[-1])

    def _transform(self, dataset: DataFrame) -> DataFrame:
        names = dataset.columns
        inputs = self.fitted.get_inputs(names)
        source_names = match_input_columns(self.fitted.featurizer, dataset, inputs, [self.getOutputCol()])
        broadcast = Broadcast(dataset.sparkSession, self.fitted)
        # Without the size in the metadata, a VectorAssembler reads the first row, which fails on a stream.
        metadata = ADDED_COLUMN_METADATA | {"ml_attr": {"num_attrs": self.numFeatures}}
        schema = T.StructType([*dataset.schema, T.StructField(self.getOutputCol(), VectorUDT(), metadata=metadata)])

        def encode_batches(batches: Batches) -> Batches:
            for batch in batches:
                table = pa.table(batch.columns, names).select(source_names).rename_columns(inputs)
                # Calling through the class makes the worker import this module, which registers it for deserialization.
                matrix = LeafEncoding.encode(broadcast.get(), table)
                yield pa.record_batch([*batch.columns, to_sparse_vectors(matrix)], schema.names)

        return ArrowMapPlan(dataset, encode_batches, schema).to_dataframe()


class LeafEncoder(Stage, _OutputParams):
    """An estimator that runs a fit up to its leaf ensembles, with text models of its own.

    The trees learn from a part of the rows, whose leaves therefore encode their labels. By default those rows get an
    empty vector, so later stages can train on the output. `leaves_mode="hybrid"` gives them their leaves.

    Args:
        labelCol: The column to predict. `label` is accepted too.
        outputCol: The name of the vector column, "leaves" by default.
        conf: A config, as a mapping or as the path of a YAML or JSON file.
        **params: Config keys, with `_` for the dot, such as `leaves_blocks`. They outrank `conf`.

    Returns:
        From `fit`, a `LeafEncoderModel`.
    """

    _model_class = LeafEncoderModel

    def _run_pipeline(self, pipeline: SparkPipeline) -> LeafEncoding:
        if not pipeline.config.leaves.blocks:
            raise LeaffoldError("A LeafEncoder needs at least one block in leaves.blocks.")
        table, text = pipeline.run_text_stage()
        return LeafEncoding(text.featurizer, pipeline.run_leaf_stage(table, text))
