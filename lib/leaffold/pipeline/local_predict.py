"""`leaffold predict` in this process: no JVM, a thread per core, and a few batches in memory at a time."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from importlib.util import find_spec
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from leaffold.core.data.values import to_list_array
from leaffold.core.fitted_model import PREDICTION, PROBABILITY, FittedModel, validate_columns
from leaffold.core.inspection.explanations import Explainer
from leaffold.core.runtime.communicator import create_thread_pool
from leaffold.core.runtime.resources import count_cores
from leaffold.io.sources import LocalTable
from leaffold.io.storage import Location

# Above this size, starting a JVM is a small part of the run, and Spark also reads and writes on every core.
_MAX_LOCAL_BYTES = 2**30


def can_score_locally(table: LocalTable) -> bool:
    """Return True if pyspark is not installed, or if Spark would give the same output and be no faster."""
    if not find_spec("pyspark"):
        return True
    from leaffold.spark.cluster.session import has_external_session

    return table.matches_spark_types and table.size_bytes <= _MAX_LOCAL_BYTES and not has_external_session()


def predict_locally(model: FittedModel, table: LocalTable, output_directory: Location, explain: bool = False) -> None:
    """Write the predictions as Parquet. The input's columns are written as they were read, in the same row order."""
    explainer = Explainer(model)
    labels = pa.array(model.target.classes)
    is_classification = model.target.task.is_classification
    types = {PREDICTION: labels.type if is_classification else pa.float64(), PROBABILITY: pa.list_(pa.float64())}
    output_types = {name: types[name] for name in model.outputs} | (explainer.output_types if explain else {})
    source_names = model.featurizer.schema.match_columns(table.schema.names, model.inputs)
    validate_columns(table.schema.names, source_names, output_types)
    schema = pa.schema([*table.schema, *output_types.items()])

    def score_batch(batch: pa.Table) -> pa.Table:
        inputs = batch.select(source_names).rename_columns(model.inputs)
        arrays = model.predict(inputs)
        if is_classification:
            arrays = {PREDICTION: labels.take(arrays[PREDICTION]), PROBABILITY: to_list_array(arrays[PROBABILITY])}
        explanations = explainer.explain_to_arrow(inputs) if explain else []
        return pa.table([*batch.columns, *(arrays[name] for name in model.outputs), *explanations], schema)

    (output_directory / "_SUCCESS").write(b"")
    file = output_directory / "part-00000.parquet"
    with pq.ParquetWriter(file.path, schema, filesystem=file.filesystem) as writer:
        for batch in _map_in_parallel(score_batch, table.read_batches()):
            writer.write_table(batch)


def _map_in_parallel(function: Callable[[pa.Table], pa.Table], batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Yield the results in order, with bounded read-ahead. `Executor.map` would read every batch first."""
    # The first batch runs alone, so that the model loads its libraries only once.
    for first_batch in islice(batches, 1):
        yield function(first_batch)
    thread_count = count_cores()
    pending: deque[Future[pa.Table]] = deque()
    with create_thread_pool(thread_count, openmp_threads=1) as pool:
        for batch in batches:
            pending.append(pool.submit(function, batch))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
