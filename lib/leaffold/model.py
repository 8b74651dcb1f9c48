"""The fitted model as users hold it. pyspark is imported only to score a Spark frame."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeGuard, overload

import numpy as np
import pyarrow as pa

from leaffold.core.data import frames
from leaffold.core.fitted_model import PREDICTION, PROBABILITY, FittedModel, validate_columns
from leaffold.core.leaves.output import format_leaf_output, to_cells
from leaffold.core.metrics_schema import FitMetrics
from leaffold.core.trees import Rule
from leaffold.errors import LeaffoldError
from leaffold.io.model_format import save_model
from leaffold.io.storage import Location

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql import DataFrame as SparkDataFrame

# Rows scored at a time, which bounds the memory that their text vectors take.
_BATCH_ROWS = 20_000


class Model:
    """A fitted model, from `leaffold.fit` or `leaffold.load`.

    Its methods take a Spark or a pandas DataFrame and return the same kind. A pandas frame needs no JVM.
    """

    def __init__(self, fitted: FittedModel):
        self.fitted = fitted

    @property
    def metrics(self) -> FitMetrics:
        """The content of metrics.json, without `seconds`."""
        return self.fitted.metrics

    @property
    def classes(self) -> list[Any]:
        """The label values, in the order of `probability`. Empty for regression."""
        return list(self.fitted.target.classes)

    @overload
    def predict(self, df: "SparkDataFrame") -> "SparkDataFrame": ...
    @overload
    def predict(self, df: "pd.DataFrame") -> "pd.DataFrame": ...
    def predict(self, df: "SparkDataFrame | pd.DataFrame") -> "SparkDataFrame | pd.DataFrame":
        """Score new rows.

        The model has learnt from the training rows, so their predictions are in sample. Use `metrics["holdout"]` to
        judge the model, and `transform` to get features of those rows.

        Args:
            df: Rows with the feature columns of the fit, in any order and dtype. It may be a streaming DataFrame.

        Returns:
            Every row and column of `df`, with `prediction` and, for classification, the array `probability`.

        Raises:
            LeaffoldError: If a column is missing, or holds values that cannot be read as they were in training.
        """
        if is_spark_frame(df):
            from leaffold.spark.scoring import predictions

            return predictions.predict(self.fitted, df)
        frame: pd.DataFrame = df
        table = self._select_inputs(frame, self.fitted.inputs, self.fitted.outputs)
        arrays = _map_batches(self.fitted.predict, table)
        if self.classes:
            arrays = {
                PREDICTION: np.array(self.classes)[arrays[PREDICTION]],
                PROBABILITY: to_cells(arrays[PROBABILITY]),
            }
        return frame.assign(**arrays)

    @overload
    def transform(self, df: "SparkDataFrame", embeddings: bool = False) -> "SparkDataFrame": ...
    @overload
    def transform(self, df: "pd.DataFrame", embeddings: bool = False) -> "pd.DataFrame": ...
    def transform(
        self, df: "SparkDataFrame | pd.DataFrame", embeddings: bool = False
    ) -> "SparkDataFrame | pd.DataFrame":
        """Compute the feature table's features for any rows, those of the fit included.

        A training row is scored by a model that did not learn from it. If the leaf ensembles learnt from it, it has
        `seen_by_leaves` set and, in `held_out` mode, null leaf ids.

        Args:
            df: Rows with the feature columns, any `group` or `time` column, and the `id` if the fit had one.
            embeddings: Whether to add a neural head's `leaf_embedding`, which is in sample for training rows.

        Returns:
            The id, the numbers and categories, the generated features, `seen_by_leaves` and the leaf ids.

        Raises:
            LeaffoldError: If a column is missing, or if `embeddings` is set and the head is not neural.
        """
        if is_spark_frame(df):
            from leaffold.spark.scoring import predictions

            return predictions.transform(self.fitted, df, embeddings)
        import pandas as pd

        frame: pd.DataFrame = df
        frame = frame.rename(columns=str)
        table = self._select_inputs(frame, self.fitted.get_transform_inputs(frame.columns), [])
        arrays = _map_batches(partial(self.fitted.transform, embeddings=embeddings), table)
        features = pd.DataFrame(format_leaf_output(arrays, self.fitted.leaves), index=frame.index)
        return pd.concat([frame[self.fitted.get_passthrough_columns(frame.columns)], features], axis=1)

    @overload
    def explain(self, df: "SparkDataFrame") -> "SparkDataFrame": ...
    @overload
    def explain(self, df: "pd.DataFrame") -> "pd.DataFrame": ...
    def explain(self, df: "SparkDataFrame | pd.DataFrame") -> "SparkDataFrame | pd.DataFrame":
        """Score new rows, and attribute each prediction to the features.

        Args:
            df: As for `predict`.

        Returns:
            What `predict` returns, with each row's `margin`, the `contributions` that sum to it, and its `words`.

        Raises:
            LeaffoldError: Unless the head is `xgboost` with `head.leaves: none`.
        """
        if is_spark_frame(df):
            from leaffold.spark.scoring.explanations import explain

            return explain(self.fitted, df)
        from leaffold.core.inspection.explanations import explain_frame

        return explain_frame(self.fitted, self.predict(df))

    def rule(self, block: str, tree: int, leaf: int) -> Rule:
        """Describe the rows that reach one leaf.

        Args:
            block: The name of a leaf block, such as "xgboost".
            tree: The tree's index in the block.
            leaf: The leaf's id in the tree.

        Returns:
            The rule. Its `str` is the readable condition, and it has `rows` and `label_mean`.
        """
        return self.fitted.leaves.get_block(block).get_rule(tree, leaf)

    def rules(self, block: str | None = None) -> "pd.DataFrame":
        """List the rule of every leaf.

        Args:
            block: The name of a leaf block, or None for all.

        Returns:
            A row per leaf: `block`, `tree`, `leaf`, `rule`, `rows`, `label_mean` and, for classification, `label`.
        """
        return self.fitted.leaves.list_rules(block)

    def curves(self) -> "pd.DataFrame":
        """List each feature's fitted curve, for a head of stumps (`booster.max_depth=1`).

        Returns:
            A row per step of each curve: `feature`, `low`, `high`, `category`, `missing` and `effect`.

        Raises:
            LeaffoldError: If the model is not additive.
        """
        from leaffold.core.heads.xgboost.curves import compute_curves

        return compute_curves(self.fitted.head)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the model as a directory of plain files.

        Args:
            path: A local path or a URI.
            overwrite: Whether to replace an earlier model there. Other files are kept.

        Raises:
            LeaffoldError: If `path` is in use, or cannot be written.
        """
        save_model(self.fitted, Location.parse(path), overwrite)

    def _repr_html_(self) -> str:
        from leaffold import report

        return report.render_summary(self.fitted)

    def _select_inputs(self, frame: "pd.DataFrame", input_names: list[str], output_names: list[str]) -> pa.Table:
        columns = [str(name) for name in frame.columns.tolist()]
        source_names = self.fitted.featurizer.schema.match_columns(columns, input_names)
        validate_columns(columns, source_names, output_names)
        return frames.select_inputs(frame, source_names, input_names)


def is_spark_frame(df: object) -> TypeGuard["SparkDataFrame"]:
    """Return True for a Spark DataFrame and False for a pandas one, without importing either library."""
    # Before Spark 4, Spark Connect's class does not derive from the classic one.
    for module_name in ("pandas", "pyspark.sql", "pyspark.sql.connect.dataframe"):
        if (module := sys.modules.get(module_name)) and isinstance(df, module.DataFrame):
            return module_name != "pandas"
    raise LeaffoldError(f"Expected a Spark or pandas DataFrame, not {type(df).__module__}.{type(df).__name__}.")


def _map_batches(function: Callable[[pa.Table], dict[str, np.ndarray]], table: pa.Table) -> dict[str, np.ndarray]:
    if table.num_rows <= _BATCH_ROWS:
        return function(table)
    batches = [function(table.slice(start, _BATCH_ROWS)) for start in range(0, table.num_rows, _BATCH_ROWS)]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
