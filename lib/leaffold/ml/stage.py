"""Base classes of the stages: running a fit, marking the added columns, saving and loading."""

import re
import zipfile
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from pyspark.ml import Estimator, Model
from pyspark.ml.util import (
    DefaultParamsReadable,
    DefaultParamsReader,
    DefaultParamsWritable,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from leaffold.config import Config
from leaffold.core import serialization
from leaffold.core.model_validation import validate_model
from leaffold.errors import LeaffoldError
from leaffold.io.model_format import FORMAT
from leaffold.ml.params import ConfigParams
from leaffold.pipeline.spark_pipeline import SparkPipeline, create_spark_pipeline
from leaffold.spark.cluster.failures import translate_spark_errors
from leaffold.spark.execution.chunks import CHUNK_BYTES, join_chunks, split_into_chunks
from leaffold.spark.names import quote_column

# In the metadata of each column that a stage adds.
ADDED_COLUMN_METADATA: dict[str, Any] = {"leaffold": True}
# CrossValidator and TrainValidationSplit leave their column of random numbers in the table.
_SPLITTER_COLUMN = re.compile(r"\w+_[0-9a-f]{12}_rand")


class FittedStage(Model, ConfigParams, MLReadable, MLWritable):
    """A Spark ML model whose state, `fitted`, is saved with `leaffold.core.serialization`."""

    fitted: Any

    def write(self) -> MLWriter:
        return _StageWriter(self)

    @classmethod
    def read(cls) -> MLReader:
        return _StageReader(cls)  # type: ignore[arg-type]


class Stage(Estimator, ConfigParams, DefaultParamsReadable, DefaultParamsWritable):
    """A Spark ML estimator that runs some or all stages of a fit."""

    _model_class: type[FittedStage]

    @abstractmethod
    def _run_pipeline(self, pipeline: SparkPipeline) -> object:
        """Run the stages that this estimator needs, and return its model's `fitted`."""

    def _fit(self, dataset: DataFrame) -> FittedStage:
        model = self._model_class()
        with translate_spark_errors():
            config = _ignore_added_columns(self._build_config(), dataset.schema)
            model.fitted = self._run_pipeline(create_spark_pipeline(dataset, config))
        return self._copyValues(model)


def mark_added_columns(df: DataFrame, names: Iterable[str]) -> DataFrame:
    """Set `ADDED_COLUMN_METADATA` on the columns `names`, so that later stages ignore them."""
    added = set(names)
    columns = [
        quote_column(name).alias(name, metadata=ADDED_COLUMN_METADATA) if name in added else quote_column(name)
        for name in df.columns
    ]
    return df.select(*columns)


def _ignore_added_columns(config: Config, schema: T.StructType) -> Config:
    """Ignore the columns that a splitter or an earlier stage added, unless the config gives them a role."""
    configured_roles = dict(config.given_roles)
    ignored = [field.name for field in schema if _is_added_column(field) and field.name not in configured_roles]
    return config.model_copy(update={"ignore": [*config.ignore, *ignored]})


def _is_added_column(field: T.StructField) -> bool:
    return (
        ADDED_COLUMN_METADATA.items() <= field.metadata.items()
        or isinstance(field.dataType, T.UserDefinedType)
        or bool(_SPLITTER_COLUMN.fullmatch(field.name))
    )


class _StageWriter(MLWriter):
    """Writes through Spark, so that a path resolves as it does for other stages. The metadata is written last."""

    def __init__(self, stage: FittedStage):
        super().__init__()
        self.stage = stage

    def saveImpl(self, path: str) -> None:
        content = serialization.to_bytes(self.stage.fitted)
        chunks = [(index * CHUNK_BYTES, chunk) for index, chunk in split_into_chunks(content)]
        self.sparkSession.createDataFrame(chunks, "start long, content binary").write.parquet(f"{path}/data")
        DefaultParamsWriter.saveMetadata(self.stage, path, _get_session_or_context(self), {"leaffoldFormat": FORMAT})


class _StageReader(DefaultParamsReader):
    def load(self, path: str) -> Any:
        metadata = self.loadMetadata(path, _get_session_or_context(self))
        if metadata["class"].rpartition(".")[2] != self.cls.__name__:
            raise LeaffoldError(f"{path} holds a {metadata['class']}, not a {self.cls.__name__}.")
        if metadata["leaffoldFormat"] > FORMAT:
            raise LeaffoldError(f"{path} has model format {metadata['leaffoldFormat']}. Upgrade leaffold to read it.")
        stage: Any = self.cls()
        self.getAndSetParams(stage._resetUid(metadata["uid"]), metadata)
        chunks = self.sparkSession.read.parquet(f"{path}/data").collect()
        try:
            stage.fitted = serialization.from_bytes(join_chunks(chunks))
            validate_model(stage.fitted)
        except LeaffoldError as error:
            raise LeaffoldError(f"Cannot open the stage at {path}: {error}") from None
        except (*serialization.DESERIALIZATION_ERRORS, zipfile.BadZipFile) as error:
            raise LeaffoldError(f"{path}/data is damaged: {error!r}.") from None
        return stage


def _get_session_or_context(reader_or_writer: MLReader | MLWriter) -> Any:
    """Return the argument for saving or loading metadata: a SparkContext in Spark 3.5, and later the session."""
    spark = reader_or_writer.sparkSession
    return reader_or_writer.sc if spark.version.startswith("3.") else spark
