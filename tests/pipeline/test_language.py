import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from language_models import MINILM, require_language_extra, save_shallow_minilm
from processes import TWO_EXECUTORS, build_environment, build_submit_command, create_spark_home, run_command
from sklearn.metrics import roc_auc_score

import leaffold
from leaffold.config import make_config
from leaffold.core.data.frames import to_arrow
from leaffold.errors import LeaffoldError
from leaffold.io.output_directory import FIT_OUTPUTS, OutputDirectory
from leaffold.io.storage import Location
from leaffold.pipeline.language import finetune
from leaffold.pipeline.spark_pipeline import create_spark_pipeline

require_language_extra()

FAST_SETTINGS = {"label": "y", "id": "id", "leaves.blocks": [], "booster.n_estimators": 5, "head.select": False}
ANIMALS = "cat dog horse cow sheep goat pig lion tiger bear wolf fox rabbit mouse deer zebra monkey camel otter"
TOOLS = "hammer wrench drill chisel pliers axe shovel saw screwdriver rake crowbar spanner clamp mallet trowel"


@dataclass
class FrozenFit:
    frame: pd.DataFrame
    model: leaffold.Model
    output_directory: Path
    settings: dict


@pytest.fixture(scope="module")
def shallow_minilm(tmp_path_factory):
    return save_shallow_minilm(tmp_path_factory.mktemp("shallow"))


@pytest.fixture(scope="module")
def frozen_fit(spark, tmp_path_factory):
    frame = make_topic_frame(200)
    frame.loc[:2, "a.b"] = [None, "", "wolf " * 3000]
    frame["code"] = np.where(frame.id % 7, frame.id % 3, np.nan)
    output_directory = tmp_path_factory.mktemp("frozen") / "out"
    settings = FAST_SETTINGS | {"text": ["a.b", "code"], "language_model.name": MINILM}
    return FrozenFit(frame, leaffold.fit(frame, out=output_directory, **settings), output_directory, settings)


def make_topic_frame(row_count, vocabulary=0, seed=0):
    """Label tools 0 and animals 1. Vocabularies 0 and 1 are disjoint, so only a pretrained model transfers."""
    random = np.random.default_rng(seed)
    y = random.integers(2, size=row_count)
    words_by_label = [words.split()[vocabulary::2] for words in (TOOLS, ANIMALS)]
    texts = [" ".join(random.choice(words_by_label[label], 2)) for label in y]
    return pd.DataFrame({"id": np.arange(row_count), "a.b": texts, "x": random.normal(size=row_count), "y": y})


def make_noise_frame(row_count):
    """Return texts that a model can memorize, with labels that are independent of them."""
    random = np.random.default_rng(0)
    syllables = [consonant + vowel for consonant in "bcdfghjklmnprstv" for vowel in "aeiou"]
    texts = [" ".join(words) for words in random.choice(syllables, (row_count, 3))]
    return pd.DataFrame({"id": np.arange(row_count), "text": texts, "y": random.integers(2, size=row_count)})


def sort_by_id(frame):
    return frame.sort_values("id", ignore_index=True)


def run_text_stage(spark, frame, output_path=None, **settings):
    """Return the text stage's table, in pandas, and its featurizer."""
    output_directory = None
    if output_path:
        output_directory = OutputDirectory(Location.parse(output_path), overwrite=True, names=FIT_OUTPUTS)
    config = make_config(FAST_SETTINGS, settings)
    table, result = create_spark_pipeline(spark.createDataFrame(frame), config, output_directory).run_text_stage()
    return sort_by_id(table.toPandas()), result.featurizer


def test_frozen_scores_generalize_to_unseen_words(frozen_fit):
    frame = make_topic_frame(100, vocabulary=1).assign(code=1)
    assert roc_auc_score(frame.y, frozen_fit.model.transform(frame)["a.b_lm_score"]) > 0.95
    assert roc_auc_score(frame.y, np.stack(frozen_fit.model.predict(frame).probability)[:, 1]) > 0.9


def test_the_feature_table_pandas_and_spark_agree(spark, frozen_fit):
    frame = frozen_fit.frame
    model = frozen_fit.model
    columns = ["a.b_lm_score", "code_lm_score", "joint_score"]
    features = sort_by_id(pd.read_parquet(frozen_fit.output_directory / "features"))
    assert not [column for column in features if column.startswith("_")]
    np.testing.assert_allclose(model.transform(frame)[columns], features[columns], atol=1e-6)
    scored = sort_by_id(model.predict(spark.createDataFrame(frame).repartition(3)).toPandas())
    np.testing.assert_allclose(np.stack(scored.probability), np.stack(model.predict(frame).probability), atol=1e-6)
    assert model.predict(frame[:0]).empty


def test_a_frozen_model_is_explained_and_reported(frozen_fit):
    explanations = frozen_fit.model.explain(make_topic_frame(20, vocabulary=1).assign(code=1))
    probabilities = np.stack(explanations.probability)
    contributions = pd.DataFrame(explanations.contributions.tolist())
    log_odds = np.log(probabilities[:, 1] / probabilities[:, 0])
    np.testing.assert_allclose(contributions.sum(axis=1), log_odds, atol=1e-4)
    assert contributions["(base)"].std() < 1e-4 * explanations.margin.std()
    report_body = (frozen_fit.output_directory / "report.html").read_text().partition("</main>")[0]
    assert not re.search(r"_leaffold_|\bnan\b", report_body)


def test_the_truncation_rate_is_reported(frozen_fit):
    metrics = json.loads((frozen_fit.output_directory / "metrics.json").read_text())["language_model"]
    assert metrics["truncated"] == {"a.b": 1 / 200, "code": 0}
    assert metrics["max_tokens"] == 256


def test_the_saved_model_scores_without_the_hub_pytorch_or_spark(frozen_fit, tmp_path):
    frame = frozen_fit.frame[:9]
    frame.to_parquet(tmp_path / "rows.parquet")
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'huggingface_hub', 'pyspark']));"
        "import leaffold, pandas; scored = leaffold.load(sys.argv[1]).predict(pandas.read_parquet(sys.argv[2]));"
        "print([row.tolist() for row in scored.probability])"
    )
    command = [sys.executable, "-c", script, frozen_fit.output_directory / "model", tmp_path / "rows.parquet"]
    actual = json.loads(subprocess.check_output(command))
    np.testing.assert_allclose(actual, np.stack(frozen_fit.model.predict(frame).probability), atol=1e-9)


def test_a_rerun_encodes_only_new_texts(spark, frozen_fit, tmp_path, capsys):
    frame = frozen_fit.frame.copy()
    frame.loc[frame.id > 196, "a.b"] = "a new text"
    output_path = shutil.copytree(frozen_fit.output_directory, tmp_path / "out")
    table, featurizer = run_text_stage(spark, frame, output_path, **frozen_fit.settings)
    assert " 1 distinct text to encode" in capsys.readouterr().out
    arrow_table = to_arrow(frame)
    expected = featurizer.add_features(arrow_table, featurizer.folds.get_model_indices(arrow_table))
    np.testing.assert_allclose(table["a.b_lm_score"], expected["a.b_lm_score"], atol=1e-6)


@pytest.mark.parametrize(("mode", "width"), [("svd", 24), ("embeddings", 384)])
def test_vectors_can_be_head_features(shallow_minilm, tmp_path, mode, width):
    frame = make_topic_frame(150)
    language_model = {"name": shallow_minilm, "mode": mode, "cache": str(tmp_path)}
    model = leaffold.fit(frame, text="a.b", language_model=language_model, **FAST_SETTINGS)
    vectors = model.transform(frame).filter(like="_lm_")
    assert list(vectors) == [f"a.b_lm_{index}" for index in range(width)]
    assert set(vectors) <= set(model.metrics["head_columns"])
    cached_vectors = pd.concat(map(pd.read_parquet, tmp_path.rglob("*.parquet")))
    assert len(cached_vectors) == frame["a.b"].nunique()


def test_finetuned_scores_do_not_leak(shallow_minilm, tmp_path):
    frame = make_noise_frame(300)
    output_path = tmp_path / "out"
    language_model = {"name": shallow_minilm, "mode": "finetune", "epochs": 12, "learning_rate": 3e-3, "batch_size": 32}
    folds = {"count": 2, "holdout": 0.3}
    leaffold.fit(frame, text="text", out=output_path, language_model=language_model, folds=folds, **FAST_SETTINGS)
    features = sort_by_id(pd.read_parquet(output_path / "features"))
    model = leaffold.load(output_path / "model")
    auc_by_split = {split: roc_auc_score(group.y, group.text_lm_score) for split, group in features.groupby("split")}
    assert auc_by_split["train"] < 0.6
    # The holdout has under 100 rows, so its AUC has a standard error of 0.06.
    assert auc_by_split["holdout"] < 0.72
    np.testing.assert_allclose(model.transform(frame).text_lm_score, features.text_lm_score, atol=1e-4)
    # The control: the model for new rows was trained on these rows, so its scores do leak.
    in_sample_scores = model.fitted.compute_serving_features(to_arrow(frame))["text_lm_score"]
    assert roc_auc_score(frame.y, in_sample_scores) > 0.95


def test_interrupted_finetuning_resumes_to_the_same_scores(spark, shallow_minilm, tmp_path, monkeypatch, capsys):
    frame = make_topic_frame(240)
    frame["y"] = 1e6 + 50 * frame.y
    language_model = {"name": shallow_minilm, "mode": "finetune", "epochs": 4, "learning_rate": 0.002}
    settings = {"text": "a.b", "task": "regression", "folds.scheme": "split", "language_model": language_model}
    expected, featurizer = run_text_stage(spark, frame, **settings)
    assert "% done, about 0:00:" in capsys.readouterr().out
    assert sum(map(bool, featurizer.generators[-1].adapters)) == 1
    assert expected["a.b_lm_score"][expected.fold == 0].isna().all()
    scored = expected[expected.fold != 0]
    assert np.abs(scored["a.b_lm_score"] - scored.y).mean() < 10

    def interrupt_halfway(description, run_chunk, min_chunk_size, initial_progress):
        run_chunk(0, 0.5)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(finetune, "run_in_chunks", interrupt_halfway)
        run_text_stage(spark, frame, tmp_path, **settings)
    for message in ("50.0% was done before", "fine-tuning has finished before"):
        resumed, _ = run_text_stage(spark, frame, tmp_path, **settings)
        assert message in capsys.readouterr().out
        np.testing.assert_array_equal(resumed["a.b_lm_score"], expected["a.b_lm_score"])


def test_an_unknown_model_name_fails_before_spark_starts(tmp_path):
    script = (
        "import sys; sys.modules['pyspark'] = None; import leaffold, pandas;"
        "leaffold.fit(pandas.DataFrame({'y': [1]}), 'y', language_model={'name': sys.argv[1]})"
    )
    process = subprocess.run([sys.executable, "-c", script, tmp_path / "absent"], capture_output=True, text=True)
    assert "neither a directory nor a model" in process.stderr


def test_a_column_that_is_not_text_is_rejected(spark, shallow_minilm):
    language_model = {"name": shallow_minilm, "columns": "a.c"}
    with pytest.raises(LeaffoldError, match=r"'a\.c', which is no text column. Did you mean 'a\.b'"):
        run_text_stage(spark, make_topic_frame(50), text="a.b", language_model=language_model)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["frozen", "finetune"])
@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_every_task_gets_scores_for_the_selected_columns(spark, shallow_minilm, task, mode):
    first = make_topic_frame(300)
    second = make_topic_frame(300, seed=1)
    frame = first.assign(**{"a.b": first["a.b"] + " " + second["a.b"], "other": second["a.b"], "y": first.y + second.y})
    language_model = {"name": shallow_minilm, "mode": mode, "columns": "a.b"}
    if mode == "finetune":
        language_model |= {"epochs": 6, "learning_rate": 0.003}
    settings = {"text": ["a.b", "other"], "task": task, "folds": {"count": 2, "holdout": 0}}
    table, _ = run_text_stage(spark, frame, language_model=language_model, **settings)
    scores = table.filter(like="_lm_")
    assert list(scores) == ([f"a.b_lm_score_{y}" for y in range(3)] if task == "multiclass" else ["a.b_lm_score"])
    predicted_means = scores.to_numpy() @ ([0, 1, 2] if task == "multiclass" else [1])
    assert np.corrcoef(predicted_means, table.y)[0, 1] > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased", "answerdotai/ModernBERT-base"])
def test_other_families_are_finetuned(spark, name):
    language_model = {"name": name, "mode": "finetune", "epochs": 5, "learning_rate": 0.002}
    frame = make_topic_frame(240)
    table, _ = run_text_stage(spark, frame, text="a.b", folds={"scheme": "split"}, language_model=language_model)
    scored = table[table.fold != 0]
    assert roc_auc_score(scored.y, scored["a.b_lm_score"]) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["frozen", "finetune"])
def test_separate_executors_get_the_weights_from_the_driver(shallow_minilm, tmp_path, mode):
    frame = make_topic_frame(200)
    frame.to_parquet(tmp_path / "rows.parquet")
    # The executors have other working directories, where this relative path does not exist.
    shutil.copytree(shallow_minilm, tmp_path / "weights")
    settings = FAST_SETTINGS | {"text": "a.b", "folds.count": 2, "language_model": {"name": "weights", "mode": mode}}
    (tmp_path / "conf.json").write_text(json.dumps(settings))
    job = ["jobs/fit.py", "--data", "rows.parquet", "--conf", "conf.json", "--out", "fit"]
    environment = build_environment(SPARK_HOME=create_spark_home(tmp_path), HF_HUB_OFFLINE="1")
    run_command(build_submit_command("--master", TWO_EXECUTORS, *job), cwd=tmp_path, env=environment)
    scores = leaffold.load(tmp_path / "fit/model").transform(frame)["a.b_lm_score"]
    expected = sort_by_id(pd.read_parquet(tmp_path / "fit/features"))["a.b_lm_score"]
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    assert roc_auc_score(frame.y, scores) > 0.8


@pytest.mark.slow
def test_holdout_labels_do_not_affect_finetuned_scores(spark, shallow_minilm):
    settings = {"text": "text", "folds.count": 2, "language_model": {"name": shallow_minilm, "mode": "finetune"}}
    frame = make_noise_frame(200)
    expected, _ = run_text_stage(spark, frame, **settings)
    is_holdout = expected.split == "holdout"
    flipped, _ = run_text_stage(spark, frame.assign(y=frame.y ^ is_holdout), **settings)
    assert is_holdout.any()
    assert expected.text_lm_score.nunique() > 100
    np.testing.assert_array_equal(flipped.text_lm_score, expected.text_lm_score)
