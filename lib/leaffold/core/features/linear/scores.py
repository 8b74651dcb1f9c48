"""The fitted text models and joint model, as a feature generator."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from leaffold.core.features.linear.blocks import FeatureMap
from leaffold.core.features.linear.label_bins import LabelBinClassifier
from leaffold.core.linear.crossfit import LinearModel
from leaffold.core.linear.matrices import Matrix
from leaffold.core.serialization import serializable
from leaffold.core.tasks.target import Target
from leaffold.core.text.tfidf import Tfidf


@serializable("linear_scores", stored_names={"has_joint_parts": "parts", "label_bins": "bands"})
@dataclass
class LinearScores:
    """Model j reads the blocks of `maps` that `inputs[j]` indexes.

    The positions are part of the file format, and other classes use `word_models` and `joint_model` instead. Text
    column j has map j, for its words, and model j. The joint model and the tabular map, where they exist, are last.

    With `has_joint_parts`, the contributions of the tabular map and of all other maps to the joint model's margin are
    output columns too.
    """

    maps: list[FeatureMap]
    inputs: list[list[int]]
    models: list[LinearModel]
    has_joint_parts: bool = False
    label_bins: LabelBinClassifier | None = None

    @property
    def word_models(self) -> list[tuple[Tfidf, LinearModel]]:
        """Each text column's word n-grams, and the model that reads only those."""
        word_maps = [tfidf for tfidf in self.maps if isinstance(tfidf, Tfidf) and not tfidf.tokenizer.max_characters]
        return list(zip(word_maps, self.models, strict=False))

    @property
    def joint_model(self) -> LinearModel | None:
        """The model that reads all of `maps`, in their order."""
        return self.models[-1] if len(self.models) > len(self.word_models) else None

    def transform(self, table: pa.Table, models: np.ndarray, target: Target) -> np.ndarray:
        return self.transform_blocks([feature_map.to_matrix(table) for feature_map in self.maps], models, target)

    def transform_blocks(self, blocks: list[Matrix], model_indices: np.ndarray, target: Target) -> np.ndarray:
        """`transform`, given the matrix of each of `maps`."""
        columns = []
        for model, inputs in zip(self.models, self.inputs, strict=True):
            if self.has_joint_parts and model is self.models[-1]:
                text_margins = model.compute_block_margins(blocks, model_indices, inputs[:-1])
                tabular_margins = model.compute_block_margins(blocks, model_indices, inputs[-1:])
                margins = model.intercepts[model_indices] + text_margins + tabular_margins
                columns += [target.task.to_scores(margins), text_margins, tabular_margins]
            else:
                margins = model.predict_margins([blocks[index] for index in inputs], model_indices)
                columns.append(target.task.to_scores(margins))
        if self.label_bins:
            columns.append(self.label_bins.predict_bins(blocks, model_indices))
        return np.hstack(columns)
