"""The inputs of the linear models: one block of features per text, n-gram type and vector column, and one tabular."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from leaffold.core.data.schema import Schema
from leaffold.core.data.shard import DataShard
from leaffold.core.features.encodings import HIGH_CARDINALITY
from leaffold.core.features.vectors import fit_joint_scalers
from leaffold.core.linear.matrices import Matrix
from leaffold.core.linear.scaling import Segments
from leaffold.core.linear.tabular import OneHotMap, fit_one_hot
from leaffold.core.linear.vectors import VectorScaler
from leaffold.core.text.char_table import build_char_table
from leaffold.core.text.tfidf import Tfidf, Tokenizer, fit_tfidf

if TYPE_CHECKING:
    from leaffold.config import Config
    from leaffold.config.text_model import TextModelConfig

# With more classes, character n-grams cost too much time, and a score column per class is too many for trees.
MANY_CLASSES = 30
# Terms times classes in one model. Above this the rarest terms are dropped, which bounds memory and network traffic.
_MAX_WEIGHTS = 2**22
_CHARACTER_NGRAM_MIN = 3
_CHARACTER_NGRAM_MAX = 4

type FeatureMap = Tfidf | VectorScaler | OneHotMap
type BlockKind = Literal["words", "characters", "vectors", "tabular"]


@dataclass(eq=False)
class FeatureBlock:
    """A fitted map, its `matrix` for this worker's rows, and the `segments` whose penalties are tuned separately."""

    kind: BlockKind
    feature_map: FeatureMap
    matrix: Matrix
    segments: Segments | None = None
    text_column: str | None = None

    @property
    def is_text(self) -> bool:
        return self.text_column is not None


def fit_feature_blocks(shard: DataShard, schema: Schema, config: "Config") -> list[FeatureBlock]:
    """Return each text's words and then, for the joint model, its characters, the vectors and the tabular columns.

    `LinearScores` relies on this order.
    """
    max_features = _MAX_WEIGHTS // shard.target.output_count
    scalers = fit_joint_scalers(shard, schema, config)
    blocks = _fit_text_blocks(shard, schema.get_columns("text"), config.text_model, max_features)
    blocks += [FeatureBlock("vectors", scaler, scaler.to_matrix(shard.table)) for scaler in scalers]
    if config.text_model.joint and schema.tabular.columns:
        one_hot = fit_one_hot(schema.tabular, shard, max_features)
        blocks.append(FeatureBlock("tabular", one_hot, one_hot.to_matrix(shard.table), _segment_one_hot(one_hot)))
    return blocks


def _fit_text_blocks(
    shard: DataShard, texts: list[str], config: "TextModelConfig", max_features: int
) -> list[FeatureBlock]:
    jobs: list[tuple[BlockKind, str]] = [("words", text) for text in texts]
    if config.joint and config.characters and shard.target.output_count <= MANY_CLASSES:
        jobs += [("characters", text) for text in texts]
    if not jobs:
        return []
    # The joint model reads all blocks, so they share its budget.
    max_terms = max_features // len(jobs) if config.joint else max_features
    tokenizers = _create_tokenizers(config)

    def fit_block(job: tuple[BlockKind, str]) -> FeatureBlock:
        kind, text = job
        tfidf, matrix = fit_tfidf(
            shard.table,
            text,
            tokenizers[kind],
            shard.communicator,
            sublinear=config.sublinear,
            min_df=config.min_df,
            max_terms=max_terms,
        )
        segments = Segments([f"{kind}:{text}"], np.zeros(matrix.width, np.int32))
        return FeatureBlock(kind, tfidf, matrix, segments, text_column=text)

    return shard.communicator.map_in_threads(fit_block, jobs)


def _create_tokenizers(config: "TextModelConfig") -> dict[BlockKind, Tokenizer]:
    char_table = build_char_table()
    return {
        "words": Tokenizer(
            char_table,
            max_characters=0,
            keep_punctuation=config.punctuation,
            ngram_min=1,
            ngram_max=config.ngrams,
            hash_bits=config.hash_bits,
        ),
        "characters": Tokenizer(
            char_table,
            max_characters=config.characters,
            keep_punctuation=False,
            ngram_min=_CHARACTER_NGRAM_MIN,
            ngram_max=_CHARACTER_NGRAM_MAX,
            hash_bits=config.hash_bits,
        ),
    }


def _segment_one_hot(one_hot: OneHotMap) -> Segments:
    """Return a segment per high-cardinality category, and one for all other columns."""
    names = ["tabular"]
    indices = np.zeros(len(one_hot.knots), np.int32)
    for index, name in enumerate(one_hot.encoder.columns):
        if len(one_hot.encoder.categories.get(name, ())) > HIGH_CARDINALITY:
            indices[one_hot.edges[index] : one_hot.edges[index + 1]] = len(names)
            names.append(f"category:{name}")
    return Segments(names, indices)
