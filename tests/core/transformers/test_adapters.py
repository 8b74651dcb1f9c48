import copy
import sys

import numpy as np
import pyarrow as pa
import pytest
from language_models import MODEL_FAMILIES, load_test_transformer, require_language_extra, save_random_model

from leaffold.core import serialization
from leaffold.core.tasks.target import Target
from leaffold.core.transformers.adapters import TrainingBatch, initialize_training, predict_margins, train_adapter

require_language_extra()

TEXTS = ["red", "a torn seam", "love it", "too small for me", "ok", "sent it back"]
LABELS_BY_TASK = {"binary": [0, 1, 0, 1, 1, 0], "multiclass": [0, 1, 2, 0, 1, 2], "regression": [9, 1, 5, 3, 7, 2]}
STEP_COUNT = 30


def load_random_transformer(directory, family):
    save_random_model(directory, family)
    return load_test_transformer(directory, mode="finetune")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return load_random_transformer(tmp_path_factory.mktemp("bert"), "bert")


def train_on_texts(transformer, task_name, step_indices, state=None):
    labels = LABELS_BY_TASK[task_name]
    y = np.array(labels, np.float64)
    target = Target("y", task_name, [] if task_name == "regression" else sorted(set(labels)))
    state = state or initialize_training(transformer, column_count=1, target=target, y=y, rank=4, seed=0)
    batches = [TrainingBatch(index, pa.table({"text": TEXTS}), y, np.ones(len(y))) for index in step_indices]
    return train_adapter(transformer, state, batches, target, learning_rate=0.02, step_count=STEP_COUNT), target


@pytest.mark.parametrize("task_name", LABELS_BY_TASK)
def test_each_task_fits_its_training_labels(bert, task_name):
    state, target = train_on_texts(bert, task_name, range(STEP_COUNT))
    margins = predict_margins(bert, state.export_adapter(), 0, TEXTS)
    np.testing.assert_allclose(target.task.predict(margins), LABELS_BY_TASK[task_name], atol=0.5)


def test_resuming_from_a_checkpoint_gives_identical_weights(bert):
    # Steps without rows are skipped, also at the checkpoint.
    step_indices = [0, 1, 3, 6, 7, 12]
    expected, _ = train_on_texts(bert, "binary", step_indices)
    partial, _ = train_on_texts(bert, "binary", step_indices[:3])
    checkpoint = serialization.from_bytes(serialization.to_bytes(partial))
    resumed, _ = train_on_texts(bert, "binary", step_indices[3:], checkpoint)
    assert serialization.to_bytes(resumed) == serialization.to_bytes(expected)


def test_alternating_adapters_keep_their_margins(bert):
    adapters = [train_on_texts(bert, "binary", range(step_count))[0].export_adapter() for step_count in (2, 4)]
    expected = [predict_margins(copy.deepcopy(bert), adapter, 0, TEXTS) for adapter in adapters]
    for index in (0, 0, 1, 0):
        np.testing.assert_array_equal(predict_margins(bert, adapters[index], 0, TEXTS), expected[index])


@pytest.mark.parametrize("family", MODEL_FAMILIES)
def test_an_adapter_scores_without_peft_and_leaves_the_base_model_unchanged(tmp_path, monkeypatch, family):
    transformer = load_random_transformer(tmp_path, family)
    expected_vectors = transformer.encode(TEXTS)
    state, _ = train_on_texts(transformer, "regression", range(STEP_COUNT))
    assert all(array.any() for array in state.weights.values())

    monkeypatch.setitem(sys.modules, "peft", None)
    margins = predict_margins(transformer, state.export_adapter(), 0, TEXTS)
    np.testing.assert_allclose(margins[:, 0], LABELS_BY_TASK["regression"], atol=0.5)
    np.testing.assert_array_equal(transformer.encode(TEXTS), expected_vectors)
