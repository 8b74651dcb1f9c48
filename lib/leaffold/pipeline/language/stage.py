"""The language model's steps in a fit: encoding before the text stage, or fine-tuning after it.

The transformer is added to the featurizer only here, on the driver, so no stage's result contains its weights.
"""

import hashlib
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from leaffold.config.language_model import LanguageModelConfig
from leaffold.core import serialization
from leaffold.core.data import values
from leaffold.core.data.names import make_unique_names
from leaffold.core.features.base import describe_scores
from leaffold.core.features.featurizer import Featurizer
from leaffold.core.features.finetuned import FineTunedScores
from leaffold.core.metrics_schema import LanguageModelMetrics
from leaffold.core.transformers.libraries import import_library
from leaffold.core.transformers.networks import TorchNetwork
from leaffold.core.transformers.transformer import Embedder, Transformer
from leaffold.errors import LeaffoldError, suggest_name
from leaffold.io.huggingface import pretrained
from leaffold.io.output_directory import OutputDirectory
from leaffold.io.storage import Location
from leaffold.log import log
from leaffold.pipeline.checkpoints import CheckpointStore
from leaffold.pipeline.language import finetune
from leaffold.pipeline.language.vectors import add_vectors
from leaffold.pipeline.profile import TableProfile
from leaffold.pipeline.timing import StageTimer
from leaffold.spark.cluster.allocation import Cluster
from leaffold.spark.cluster.settings import get_setting
from leaffold.spark.execution.collect import collect_arrow
from leaffold.spark.io.writer import validate_shared_storage
from leaffold.spark.names import quote_column

_DEFAULT_CACHE_DIRECTORY = "_leaffold_vectors"
_TRUNCATION_SAMPLE_SIZE = 5000
# In the text stage, one vector element takes as much memory as this many bytes of text.
_TEXT_BYTES_PER_ELEMENT = 3


@dataclass
class LanguageModelStage:
    """Create it with `load_language_stage`. `digest` identifies the transformer's weights and settings.

    The pipeline calls `describe` and `prepare_input` before the text stage, and `add_to_featurizer` after it.
    """

    config: LanguageModelConfig
    transformer: Transformer
    digest: str
    checkpoints: CheckpointStore
    output_directory: OutputDirectory | None
    timer: StageTimer

    @property
    def is_finetuning(self) -> bool:
        return self.config.mode == "finetune"

    @property
    def packages(self) -> list[str]:
        """The modules that the workers must be able to import."""
        if self.is_finetuning:
            return ["tokenizers", "torch", "transformers", "peft"]
        if isinstance(self.transformer.network, TorchNetwork):
            return ["tokenizers", "torch", "transformers"]
        return ["tokenizers", "onnxruntime"]

    def describe(self, profile: TableProfile, fingerprint: str) -> LanguageModelMetrics:
        """Validate the text columns and log their truncation rates. Return the model's section of metrics.json."""
        tokenizer = self.transformer.tokenizer
        _validate_text_columns(profile, self.config)
        truncation_rates = self.checkpoints.load_result("language", fingerprint)
        if not truncation_rates:
            truncation_rates = self._measure_truncation_rates(profile)
            self.checkpoints.save_result("language", fingerprint, truncation_rates)
        for column, rate in truncation_rates.items():
            log.info(f"  {rate:.1%} of the texts in {column} are truncated at {tokenizer.max_length} tokens")
        return {
            "name": self.config.name,
            "mode": self.config.mode,
            "precision": self.transformer.precision,
            "pooling": self.transformer.pooling.modes,
            "prefix": tokenizer.prefix,
            "max_tokens": tokenizer.max_length,
            "truncated": truncation_rates,
        }

    def prepare_input(self, profile: TableProfile, cluster: Cluster) -> TableProfile:
        """Return the text stage's input: with vector columns added, or with the texts passed through to fine-tuning."""
        text_columns = self.config.select_text_columns(profile.roles)
        if self.is_finetuning:
            return replace(profile, passthrough_columns=profile.passthrough_columns + text_columns)
        element_count = profile.row_count * len(text_columns) * self.transformer.width
        text_bytes = profile.text_bytes + element_count * _TEXT_BYTES_PER_ELEMENT
        cluster.estimate_memory(profile.row_count, len(profile.table.columns), text_bytes)
        with self.timer.measure("language", "Encoding the texts"):
            cache_directory = self._resolve_cache_directory(profile.table.sparkSession)
            table = add_vectors(
                profile.table, text_columns, self.transformer, cluster.slots, self.checkpoints, cache_directory
            )
        return replace(profile, table=table, text_bytes=text_bytes)

    def add_to_featurizer(
        self, table: DataFrame, featurizer: Featurizer, fingerprint: str, cluster: Cluster
    ) -> tuple[DataFrame, Featurizer]:
        """Add the transformer to the text stage's featurizer. Fine-tuning runs here, and adds its scores to `table`."""
        text_columns = self.config.select_text_columns(featurizer.schema.roles)
        if not self.is_finetuning:
            return table, replace(featurizer, embedder=Embedder(self.transformer, text_columns))
        features = [
            feature
            for column in text_columns
            for feature in describe_scores(f"{column}_lm", [column], featurizer.target, from_text=True, in_joint=False)
        ]
        score_columns = make_unique_names((feature.name for feature in features), table.columns)
        features = [replace(feature, name=name) for feature, name in zip(features, score_columns, strict=True)]
        if adapter_files := self.checkpoints.load_result("finetune", fingerprint):
            log.info("The fine-tuning has finished before, for this data and config")
            table = self.checkpoints.load_table("finetune")
            generator = FineTunedScores(self.transformer, text_columns, adapter_files)
        else:
            with self.timer.measure("language", "Fine-tuning"):
                table, generator = self._run_finetuning(table, featurizer, score_columns, fingerprint, cluster)
        generators = [*featurizer.generators, generator]
        return table, replace(featurizer, generators=generators, features=featurizer.features + features)

    def _run_finetuning(
        self, table: DataFrame, featurizer: Featurizer, score_columns: list[str], fingerprint: str, cluster: Cluster
    ) -> tuple[DataFrame, FineTunedScores]:
        checkpoint_directory = None
        if self.output_directory:
            checkpoint_directory = self.output_directory.work / f"checkpoints-{fingerprint[:16]}"
        generator = finetune.finetune_models(
            table, featurizer, self.transformer, self.config, cluster, checkpoint_directory
        )
        table = finetune.add_finetuned_scores(table, generator, featurizer, score_columns, cluster.slots)
        table = self.checkpoints.save_table("finetune", table)
        self.checkpoints.save_result("finetune", fingerprint, generator.adapters)
        return table, generator

    def _measure_truncation_rates(self, profile: TableProfile) -> dict[str, float]:
        """Return each text column's fraction of truncated texts, in a deterministic sample of the rows."""
        tokenizer = self.transformer.tokenizer
        text_columns = self.config.select_text_columns(profile.roles)
        # Twice the tokenizer's limit, since carriage returns do not count towards it.
        max_characters = 2 * tokenizer.max_characters
        substrings = [
            F.substring(quote_column(column).cast("string"), 1, max_characters).alias(f"text{index}")
            for index, column in enumerate(text_columns)
        ]
        row_hash = F.xxhash64(*map(quote_column, profile.passthrough_columns + text_columns)).alias("hash")
        sample = collect_arrow(
            profile.table.select(*substrings, row_hash).orderBy("hash").limit(_TRUNCATION_SAMPLE_SIZE)
        )
        rates = {}
        for index, column in enumerate(text_columns):
            texts = values.to_texts(sample.column(index)).to_pylist()
            rates[column] = round(sum(map(tokenizer.is_truncated, texts)) / len(texts), 4)
        return rates

    def _resolve_cache_directory(self, spark: SparkSession) -> Location | None:
        """Return the vector cache of `digest`, which differs by model, prefix, maximum length and precision."""
        if self.config.cache:
            cache_root = Location.parse(self.config.cache)
            validate_shared_storage(spark, OutputDirectory(cache_root, overwrite=False))
        elif self.output_directory:
            cache_root = self.output_directory.root / _DEFAULT_CACHE_DIRECTORY
        else:
            return None
        return cache_root / self.digest[:16]


def load_language_stage(
    spark: SparkSession,
    config: LanguageModelConfig,
    checkpoints: CheckpointStore,
    output_directory: OutputDirectory | None,
    timer: StageTimer,
) -> LanguageModelStage | None:
    """Load the model, so that an invalid one fails before any Spark job. Return None if `config.name` is unset."""
    if not config.name:
        return None
    with timer.measure("language_load", f"Loading {config.name}"):
        has_task_gpus = bool(get_setting(spark, "spark.task.resource.gpu.amount"))
        has_gpus = has_task_gpus or import_library("torch").cuda.is_available()
        transformer = pretrained.load_transformer(config, has_gpus=has_gpus)
        digest = hashlib.sha256(b"".join(serialization.serialize(transformer).values())).hexdigest()
    return LanguageModelStage(config, transformer, digest, checkpoints, output_directory, timer)


def _validate_text_columns(profile: TableProfile, config: LanguageModelConfig) -> None:
    text_columns = [column for column, role in profile.roles.items() if role == "text"]
    for column in config.columns:
        if column not in text_columns:
            raise LeaffoldError(
                f"language_model.columns has {column!r}, which is no text column.{suggest_name(column, text_columns)}"
            )
    if not text_columns:
        raise LeaffoldError("language_model.name is set, but there is no text column. List one under text.")
