import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from leaf_fits import compute_loss, fit_with_leaves, make_interaction_table, predict_scores

from leaffold import LeaffoldError
from leaffold.config import make_config
from leaffold.core.heads.neural.boosted_leafnet import group_trees
from leaffold.core.heads.preprocessor import encode_leaves_one_hot
from leaffold.core.heads.registry import validate_head
from leaffold.core.tasks.target import Target

torch = pytest.importorskip("torch")
TABLE = make_interaction_table(1000)


@pytest.fixture(scope="module")
def boosted_model():
    return fit_with_leaves(TABLE, "binary", **{"head.kind": "boosted_leafnet"})


def test_the_cpu_pooling_gives_the_values_and_gradient_of_embedding_bag():
    from leaffold.core.heads.neural.embedding import embed_bags, embed_bags_with_torch

    random = np.random.default_rng(0)
    leaf_ids = random.integers(-1, 5, (30, 2)).astype(np.int16)
    leaf_ids[[0, -1]] = -1
    bags = encode_leaves_one_hot(leaf_ids, np.array([0, 5]), 10, 0.5)
    output_gradient = torch.randn(30, 16)
    results = []
    table = torch.tensor(random.normal(size=(10, 16)), dtype=torch.float32, requires_grad=True)
    for pool in (embed_bags, embed_bags_with_torch):
        pooled = pool(bags, table)
        results.append((pooled, *torch.autograd.grad((pooled * output_gradient).sum(), table)))
    torch.testing.assert_close(*results)


def test_training_stops_early_and_keeps_the_best_epoch():
    noise = TABLE.assign(binary=np.random.default_rng(0).random(len(TABLE)) < 0.5)
    model = fit_with_leaves(noise, "binary", **{"head.kind": "leafnet", "head.network.epochs": 50})
    metrics = model.metrics["leafnet"]
    assert len(metrics["validation"]) == 2
    for member in metrics["validation"]:
        assert member["epochs"] == [np.argmin(member["curves"][0]) + 1]
        assert len(member["curves"][0]) < 15


def test_each_stage_takes_the_next_trees(boosted_model):
    assert [group.tolist() for group in group_trees(boosted_model.fitted.leaves, 5)][:2] == [[0, 1, 2], [3, 4]]
    assert [stage.trees.tolist() for stage in boosted_model.fitted.head.members[-1]] == [[*range(6)], [*range(6, 12)]]


def test_an_embedding_is_the_mean_of_the_vectors_of_the_rows_leaves(boosted_model):
    transformed = boosted_model.transform(TABLE[:50], embeddings=True)
    leaf_ids = np.stack(transformed.leaves_xgboost)
    stages = boosted_model.fitted.head.members[-1]
    expected = np.hstack(
        [stage.weights["leaves"][leaf_ids[:, stage.trees] + stage.leaf_offsets].mean(axis=1) for stage in stages]
    )
    assert expected.std(axis=0).max() > 0
    np.testing.assert_allclose(np.stack(transformed.leaf_embedding), expected, atol=1e-6)
    assert "leaf_embedding" not in boosted_model.transform(TABLE[:5])


def test_a_head_without_a_network_has_no_embeddings():
    with pytest.raises(LeaffoldError, match="no leaf embeddings"):
        fit_with_leaves(TABLE[:200], "binary").transform(TABLE[:5], embeddings=True)


def test_a_saved_network_scores_without_torch(boosted_model, tmp_path):
    boosted_model.save(tmp_path / "model")
    TABLE[:5].to_parquet(tmp_path / "rows.parquet")
    program = (
        "import sys; sys.modules['torch'] = None; import leaffold, pandas;"
        "print(leaffold.load('model').predict(pandas.read_parquet('rows.parquet')).probability[4][1])"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    assert float(output) == pytest.approx(predict_scores(boosted_model, TABLE[:5])[4, 1])


@pytest.mark.parametrize("kind", ["leafnet", "boosted_leafnet", "blend"])
def test_validation_names_the_missing_extra(kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(LeaffoldError, match="'torch' extra"):
        validate_head(make_config({"label": "y", "head.kind": kind}), Target("y", "regression", []))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_requesting_cuda_without_a_gpu_is_an_error():
    with pytest.raises(LeaffoldError, match="finds no GPU"):
        fit_with_leaves(TABLE[:200], "binary", **{"head.kind": "leafnet", "head.network.device": "cuda"})


def test_a_gpu_on_which_cuda_fails_to_initialize_is_skipped(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert fit_with_leaves(TABLE[:200], "binary", **{"head.kind": "leafnet"}).metrics["leafnet"]["device"] == "cpu"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_a_gpu_reaches_the_loss_of_the_cpu(task):
    gpu, cpu = (
        fit_with_leaves(TABLE, task, **{"head.kind": "leafnet", "head.network.device": device})
        for device in ("auto", "cpu")
    )
    assert gpu.metrics["leafnet"]["device"] == "cuda"
    test_table = make_interaction_table(500, seed=1)
    assert compute_loss(gpu, test_table) == pytest.approx(compute_loss(cpu, test_table), rel=0.01)


def test_with_many_classes_the_network_starts_from_the_text_scores():
    random = np.random.default_rng(0)
    label = random.integers(40, size=1600)
    words = [f"topic{code} filler{other}" for code, other in zip(label, random.integers(500, size=1600), strict=True)]
    table = pd.DataFrame({"multiclass": label, "note": words})
    settings = {"head.kind": "leafnet", "text": ["note"], "numeric": [], "categorical": [], "leaves.blocks": []}
    assert compute_loss(fit_with_leaves(table[:1200], "multiclass", **settings), table[1200:]) < 0.2
