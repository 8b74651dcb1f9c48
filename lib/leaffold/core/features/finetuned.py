"""Text scores from a transformer that was fine-tuned once per fold. pipeline/language/finetune.py trains it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from leaffold.core.data.folds import Folds
from leaffold.core.serialization import EmbeddedFile, serializable
from leaffold.core.tasks.target import Target
from leaffold.core.transformers import adapters
from leaffold.core.transformers.libraries import import_library
from leaffold.core.transformers.transformer import Transformer, get_distinct_texts


@serializable("finetuned_scores")
@dataclass
class FineTunedScores:
    """`adapters` has a safetensors file per cross-fitted model, or None for one that was not trained."""

    transformer: Transformer
    texts: list[str]
    adapters: list[EmbeddedFile | None]

    def transform(self, table: pa.Table, models: np.ndarray, target: Target) -> np.ndarray:
        margins = np.full((len(self.texts), table.num_rows, target.output_count), np.nan)
        for model_index, file in enumerate(self.adapters):
            mask = models == model_index
            if not file or not mask.any():
                continue
            adapter = import_library("safetensors.numpy").load(file.content)
            for text_index, name in enumerate(self.texts):
                distinct_texts, indices = get_distinct_texts(table[name].filter(mask))
                distinct_margins = adapters.predict_margins(self.transformer, adapter, text_index, distinct_texts)
                margins[text_index, mask] = distinct_margins[indices]
        return np.hstack([target.task.to_scores(text_margins) for text_margins in margins])


def get_required_models(folds: Folds) -> list[int]:
    """Return the models that score the head's rows, the holdout and new rows. The two-part split has only one."""
    split_indices = list(folds.head_folds)
    if folds.has_holdout:
        split_indices.append(folds.fold_count)
    model_indices = [*folds.model_by_split[split_indices], folds.refit_model_index]
    return sorted({int(index) for index in model_indices if index >= 0})


def serialize_adapter(model_index: int, state: adapters.TrainingState) -> EmbeddedFile:
    content = import_library("safetensors.numpy").save(state.export_adapter())
    return EmbeddedFile(f"language/adapter-{model_index}.safetensors", content)
