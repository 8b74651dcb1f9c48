"""The reference recipe from stock parts: Spark MLlib, a pandas UDF and `xgboost.spark`. It does not import leaffold.

    python benchmarks/stock_spark.py [TASK_DIR] [--master 'local[*]'] [--rows N]

The task must be binary, with a 0/1 label and an id column. Prints one JSON line, with the test AUC and the seconds of:

    start        starting Spark and counting the rows
    text         per text column: TF-IDF of hashed word 1-2-grams, and five fold models and one on all rows
    leaves_fit   an XGBoost and a LightGBM ensemble of 100 trees each, on 100,000 rows
    leaves_emit  writing every training row's 200 leaf ids to Parquet
    train        200 rounds of distributed XGBoost, on the numbers, category codes and text scores
    predict      the training rows again, from raw columns to written probabilities

The constants below mirror conf/reference.yaml.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from generated_task import FORUM_POSTS_ROW_COUNT, write_task
from pyspark.ml import Pipeline, PipelineModel, feature
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.functions import vector_to_array
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from xgboost.spark import SparkXGBClassifier

FOLD_COUNT = 5
HASH_BUCKET_COUNT = 2**18
LEAF_SAMPLE_ROW_COUNT = 100_000
LEAF_TREE_COUNT = 100
XGBOOST_LEAF_PARAMS = {"objective": "binary:logistic", "max_depth": 6, "learning_rate": 0.1}
LIGHTGBM_LEAF_PARAMS = {"objective": "binary", "num_leaves": 63, "learning_rate": 0.1, "verbose": -1}
HEAD_PARAMS = {"n_estimators": 200, "max_depth": 6, "learning_rate": 0.1}


def start_session(master: str) -> SparkSession:
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    settings = {
        "spark.driver.memory": "8g",
        "spark.sql.execution.arrow.pyspark.enabled": "true",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    spark = SparkSession.builder.master(master).config(map=settings).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    # The default of 200 partitions would spend most of each join on scheduling.
    spark.conf.set("spark.sql.shuffle.partitions", spark.sparkContext.defaultParallelism)
    return spark


def get_positive_probability() -> Column:
    return vector_to_array("probability")[1]


def create_term_counter(text_column: str) -> Pipeline:
    return Pipeline(
        stages=[
            feature.RegexTokenizer(inputCol=text_column, outputCol="unigrams", pattern=r"(?U)\W+"),
            feature.NGram(inputCol="unigrams", outputCol="bigrams", n=2),
            feature.SQLTransformer(statement="SELECT *, concat(unigrams, bigrams) AS ngrams FROM __THIS__"),
            feature.HashingTF(inputCol="ngrams", outputCol="term_counts", numFeatures=HASH_BUCKET_COUNT),
        ]
    )


def create_tfidf_scaler() -> Pipeline:
    idf = feature.IDF(inputCol="term_counts", outputCol="tfidf")
    return Pipeline(stages=[idf, feature.Normalizer(inputCol="tfidf", outputCol="features")])


class StockSparkJob:
    """One fit of the recipe on the task in `task_directory`. Intermediate tables go to `output_directory`."""

    def __init__(self, task_directory: Path, output_directory: Path):
        roles = json.loads((task_directory / "task.json").read_text())
        self.task_directory = task_directory
        self.output_directory = output_directory
        self.id_column = roles["id"]
        self.label = roles["label"]
        self.text_columns = roles["text"]
        self.category_columns = roles["categorical"]
        self.code_columns = [f"{name}_code" for name in self.category_columns]
        self.feature_columns = [*roles["numeric"], *self.code_columns, *(f"{name}_score" for name in roles["text"])]
        self.text_models: dict[str, PipelineModel] = {}
        self.seconds: dict[str, float] = {}

    def run(self, master: str) -> dict[str, float]:
        """Return the seconds of each stage, and `auc`."""
        with self._measure_stage("start"):
            spark = start_session(master)
            train = self._read_split(spark, "train")
            row_count = train.count()
        with self._measure_stage("text"):
            table = train.drop(*self.text_columns)
            for name in self.text_columns:
                table = table.join(self._cross_fit_text(train, name, row_count), self.id_column)
            table = self._materialize(table, "text_scores")
            spark.catalog.clearCache()
        with self._measure_stage("leaves_fit"):
            indexer = feature.StringIndexer(inputCols=self.category_columns, outputCols=self.code_columns)
            category_encoder = indexer.setHandleInvalid("keep").fit(table)
            table = category_encoder.transform(table)
            leaf_ids = self._fit_leaf_ensembles(table, row_count)
        with self._measure_stage("leaves_emit"):
            table = self._materialize(table.withColumn("leaves", leaf_ids), "features")
        with self._measure_stage("train"):
            head = SparkXGBClassifier(
                features_col=self.feature_columns,
                label_col=self.label,
                num_workers=spark.sparkContext.defaultParallelism,
                **HEAD_PARAMS,
            ).fit(table)
        tabular_model = PipelineModel([category_encoder, head])
        with self._measure_stage("predict"):
            self._materialize(self._predict(train, tabular_model), "predictions")
        evaluator = BinaryClassificationEvaluator(rawPredictionCol="score", labelCol=self.label)
        auc = evaluator.evaluate(self._predict(self._read_split(spark, "test"), tabular_model))
        spark.stop()
        return self.seconds | {"auc": auc}

    def _cross_fit_text(self, train: DataFrame, text_column: str, row_count: int) -> DataFrame:
        """Return the ids with their out-of-fold scores, and add the model on all rows to `text_models`."""
        key_columns = [self.id_column, self.label]
        # Both tables are cached, so that each text is tokenized once and scaled once.
        counter = create_term_counter(text_column).fit(train)
        counts = counter.transform(train).select(*key_columns, "term_counts").cache()
        scaler = create_tfidf_scaler().fit(counts)
        fold = F.pmod(F.xxhash64(self.id_column), F.lit(FOLD_COUNT)).alias("fold")
        vectors = scaler.transform(counts).select(*key_columns, fold, "features").cache()
        vectors.count()
        counts.unpersist()

        # MLlib penalizes the mean loss, so C = 1 is a `regParam` of 1 / rows.
        estimator = LogisticRegression(labelCol=self.label, regParam=1 / row_count, standardization=False, tol=1e-4)
        score = get_positive_probability().alias(f"{text_column}_score")
        fold_scores = []
        for fold_index in range(FOLD_COUNT):
            in_fold = F.col("fold") == fold_index
            fold_model = estimator.fit(vectors.where(~in_fold))
            fold_scores.append(fold_model.transform(vectors.where(in_fold)).select(self.id_column, score))
        self.text_models[text_column] = PipelineModel([counter, scaler, estimator.fit(vectors)])
        return reduce(DataFrame.unionByName, fold_scores)

    def _fit_leaf_ensembles(self, table: DataFrame, row_count: int) -> Column:
        """Fit both ensembles on the driver, and return the expression for a row's leaf ids."""
        fraction = min(1.0, LEAF_SAMPLE_ROW_COUNT / row_count)
        sample = table.sample(fraction, seed=0).select(self.label, *self.feature_columns).toPandas()
        labels = sample.pop(self.label).to_numpy()
        matrix = sample.to_numpy(np.float32)
        boosters = (
            xgboost.train(XGBOOST_LEAF_PARAMS, xgboost.DMatrix(matrix, labels), LEAF_TREE_COUNT),
            lightgbm.train(LIGHTGBM_LEAF_PARAMS, lightgbm.Dataset(matrix, labels), LEAF_TREE_COUNT),
        )
        broadcast = table.sparkSession.sparkContext.broadcast(boosters)

        @F.pandas_udf("array<int>")
        def predict_leaves(batches: Iterator[pd.DataFrame]) -> Iterator[pd.Series]:
            xgboost_booster, lightgbm_booster = broadcast.value
            # Spark already runs one task per core.
            xgboost_booster.set_param("nthread", 1)
            for batch in batches:
                inputs = batch.to_numpy(np.float32)
                xgboost_ids = xgboost_booster.predict(xgboost.DMatrix(inputs), pred_leaf=True)
                lightgbm_ids = lightgbm_booster.predict(inputs, pred_leaf=True, num_threads=1)
                yield pd.Series(list(np.column_stack([xgboost_ids, lightgbm_ids]).astype(np.int32)))

        return predict_leaves(F.struct(*self.feature_columns))

    def _predict(self, df: DataFrame, tabular_model: PipelineModel) -> DataFrame:
        for name, text_model in self.text_models.items():
            df = text_model.transform(df).select(*df.columns, get_positive_probability().alias(f"{name}_score"))
        return tabular_model.transform(df).select(self.id_column, self.label, get_positive_probability().alias("score"))

    def _read_split(self, spark: SparkSession, split: str) -> DataFrame:
        return spark.read.parquet(str(self.task_directory / f"{split}.parquet")).fillna("", self.text_columns)

    def _materialize(self, df: DataFrame, name: str) -> DataFrame:
        """Write `df` and read it back, so that its work counts towards the current stage."""
        path = str(self.output_directory / name)
        df.write.parquet(path)
        return df.sparkSession.read.parquet(path)

    @contextmanager
    def _measure_stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] = round(time.perf_counter() - start, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path, nargs="?", metavar="TASK_DIR")
    parser.add_argument("--master", default="local[*]")
    parser.add_argument("--rows", type=int, default=FORUM_POSTS_ROW_COUNT, help="training rows of the generated task")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory)
        task_directory = options.task or output_directory / "task"
        if not options.task:
            write_task(task_directory, options.rows)
        print(json.dumps(StockSparkJob(task_directory, output_directory).run(options.master)))


if __name__ == "__main__":
    main()
