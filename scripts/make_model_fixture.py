"""Writes the missing models of tests/fixtures/format-N, each with its scores for the fixture rows.

Every later version must open these and score alike, so an existing directory is never written again. It needs all
extras. Add a case whenever a serializable kind or field is added.
"""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import leaffold
from leaffold.demo import products
from leaffold.io.model_format import FORMAT

FIXTURE_DIRECTORY = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / f"format-{FORMAT}"
SMALL_CONFIG = {
    "text_model.hash_bits": 10,
    "folds.count": 3,
    "booster.n_estimators": 20,
    "leaves.blocks": [{"library": library, "trees": 3, "depth": 3} for library in ("xgboost", "lightgbm")],
}
SMALL_NETWORK = {"head.network": {"embedding": 8, "width": 8, "epochs": 3, "folds": 1, "stages": 2}}


def make_table(row_count: int, seed: int) -> pd.DataFrame:
    frame = products(row_count, seed)
    frame["listed"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.product_id % 400, "D")
    frame["seller"] = "s" + (frame.product_id % 40).astype(str)
    frame.loc[::7, "description"] = "Überraschung! 很好的 " + frame.description
    frame.loc[3::11, ["description", "rating"]] = None
    return frame


def add_vectors(frame: pd.DataFrame) -> pd.DataFrame:
    vectors = np.random.default_rng(0).normal(size=(len(frame), 4)) + frame.clicked.to_numpy()[:, None]
    return frame.assign(embedding=list(vectors))


def save_language_model(directory: Path) -> str:
    """Save a one-layer BERT with random weights and a Dense module, and return its path."""
    import torch
    import transformers
    from safetensors.torch import save_file

    torch.manual_seed(0)
    words = sorted({word for text in products(400).description for word in text.replace(",", "").split()})
    vocabulary = {token: index for index, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(directory)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(vocabulary), max_position_embeddings=32, **sizes)
    transformers.BertModel(config).save_pretrained(directory)
    module_paths = {"Transformer": "", "Dense": "2_Dense"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in module_paths.items()]
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "2_Dense").mkdir()
    save_file({"linear.weight": torch.randn(8, 16) / 4}, directory / "2_Dense" / "model.safetensors")
    return str(directory)


def save_catboost_model(path: Path) -> str:
    """Save a CatBoost model with a categorical feature, and return its path."""
    import catboost

    frame = make_table(400, seed=1)
    model = catboost.CatBoostClassifier(3, depth=3, verbose=0, allow_writing_files=False)
    model.fit(frame[["price", "category"]], frame.clicked, cat_features=["category"]).save_model(str(path))
    return str(path)


def build_cases() -> dict[str, dict[str, Any]]:
    """Return the settings of each model, by directory name. External models go to the working directory."""
    language_model = {"language_model.name": save_language_model(Path("tiny-bert"))}
    catboost_blocks = [
        {"library": "catboost", "trees": 3, "depth": 3},
        {"model": save_catboost_model(Path("model.cbm"))},
    ]
    return {
        "binary": {},
        "multiclass": {"label": "category"},
        "regression": {"label": "price"},
        "linear": {"head.kind": "linear", "label": "price"},
        "leafnet": {"head.kind": "leafnet", "label": "category", **SMALL_NETWORK},
        "boosted_leafnet": {"head.kind": "boosted_leafnet", **SMALL_NETWORK},
        "blend": {"head.kind": "blend", **SMALL_NETWORK},
        "leaf_categories": {"head.leaves": "categories", "leaves.output": "columns", "group": "seller"},
        "leaf_score": {"head.leaves": "score", "time": "listed"},
        "entity_effects": {},
        "entity_statistics": {"group": "seller", "head.select": False},
        "catboost": {"leaves.blocks": catboost_blocks},
        "vectors": {"numeric": ["embedding"]},
        "vectors_svd": {"numeric": ["embedding"], "language_model": {"mode": "svd", "components": 2}},
        "language_int8": {**language_model, "language_model.precision": "int8"},
        "language_float32": {**language_model, "language_model.precision": "float32"},
        "language_finetune": {**language_model, "language_model.mode": "finetune"},
    }


def write_model(directory: Path, settings: dict[str, Any]) -> None:
    frame = make_table(400, seed=0)
    rows = pd.read_parquet(FIXTURE_DIRECTORY / "rows.parquet")
    if "embedding" in settings.get("numeric", []):
        frame = add_vectors(frame)
        rows = add_vectors(rows)
    if directory.name.startswith("entity"):
        frame["description"] = frame.description[frame.index // 2].to_numpy()
    model = leaffold.fit(frame, **{"label": "clicked", "id": "product_id"} | SMALL_CONFIG | settings)
    model.save(directory / "model")
    # Training rows exercise the fold routing of `transform`, which new rows do not.
    rows = pd.concat([rows, frame[:30]], ignore_index=True)
    rows.to_parquet(directory / "rows.parquet")
    model.predict(rows).drop(columns=rows.columns).to_parquet(directory / "predict.parquet")
    model.transform(rows).to_parquet(directory / "transform.parquet")


def write_pipeline(directory: Path, settings: dict[str, Any]) -> None:
    from pyspark.ml import Pipeline

    from leaffold.ml import LeafEncoder, Leaffold, TextScorer
    from leaffold.spark.cluster.session import get_session

    spark = get_session()
    frame = make_table(400, seed=0)
    conf = {"label": "clicked", "id": "product_id"} | SMALL_CONFIG | settings
    stages = [TextScorer(conf=conf), LeafEncoder(conf=conf), Leaffold(conf=conf)]
    model = Pipeline(stages=stages).fit(spark.createDataFrame(frame))
    model.save(str(directory / "pipeline"))
    for checksum_file in directory.rglob("*.crc"):
        checksum_file.unlink()
    rows = pd.concat([pd.read_parquet(FIXTURE_DIRECTORY / "rows.parquet"), frame[:30]], ignore_index=True)
    rows.to_parquet(directory / "rows.parquet", coerce_timestamps="us")
    scores = model.transform(spark.read.parquet(str(directory / "rows.parquet"))).drop(*rows.columns).toPandas()
    for name in ("leaves", "probability", "rawPrediction"):
        scores[name] = [vector.toArray() for vector in scores[name]]
    scores.to_parquet(directory / "transform.parquet")


def write_if_missing(name: str, write: Callable[[Path, dict[str, Any]], None], settings: dict[str, Any]) -> None:
    directory = FIXTURE_DIRECTORY / name
    if directory.exists():
        return
    try:
        write(directory, settings)
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        raise


def main() -> None:
    if not FIXTURE_DIRECTORY.exists():
        FIXTURE_DIRECTORY.mkdir(parents=True)
        make_table(30, seed=100).to_parquet(FIXTURE_DIRECTORY / "rows.parquet")
    # A model records its language model's name, so that must be a relative path.
    with tempfile.TemporaryDirectory() as scratch_directory, contextlib.chdir(scratch_directory):
        for name, settings in build_cases().items():
            write_if_missing(name, write_model, settings)
        write_if_missing("spark_pipeline", write_pipeline, {})


if __name__ == "__main__":
    main()
