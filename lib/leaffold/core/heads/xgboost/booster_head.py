"""The fitted XGBoost head. Scoring does not import XGBoost."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from leaffold.core.data.encoder import Encoder
from leaffold.core.heads.xgboost.trainer import pad_empty_columns
from leaffold.core.serialization import EmbeddedFile, serializable
from leaffold.core.tasks.target import Target
from leaffold.core.trees import Forest, xgboost_trees


@serializable("xgboost_head", stored_names={"base_margin_columns": "start", "base_margin_offset": "start_offset"})
@dataclass
class XGBoostHead:
    """Boosted trees over the columns of `encoder`.

    Attributes:
        base_margin_columns: The score columns whose margins the trees add to. It may be empty.
        forest: The trees as flat arrays, which scoring uses.
        booster: The same trees in XGBoost's file format.
        base_margin_offset: A constant that is added to the margins of `base_margin_columns`.
    """

    encoder: Encoder
    base_margin_columns: list[str]
    target: Target
    objective: str
    forest: Forest
    booster: EmbeddedFile
    base_margin_offset: float = 0.0

    def compute_base_margins(self, table: pa.Table) -> np.ndarray:
        if not self.base_margin_columns:
            return np.zeros((table.num_rows, self.target.output_count))
        scores = Encoder(self.base_margin_columns, {}).to_matrix(table)
        return self.target.task.to_margins(scores) + self.base_margin_offset

    def predict_margins(self, table: pa.Table) -> np.ndarray:
        x = pad_empty_columns(self.encoder.to_matrix(table))
        margins = self.forest.predict_margins(x) + self.compute_base_margins(table)
        # A regression margin is the prediction itself, so a custom objective's link function is inverted here.
        if not self.target.task.is_classification and self.objective in xgboost_trees.LOGIT_LINK:
            return 1 / (1 + np.exp(-margins))
        return np.exp(margins) if self.objective in xgboost_trees.LOG_LINK else margins
