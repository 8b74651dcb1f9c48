import os
import uuid

import pytest
from chispa import assert_df_equality
from core_fits import PRODUCT_ROLES, fit_core
from pyspark.sql import functions as F

import leaffold
from leaffold import LeaffoldError, cli
from leaffold.demo import products
from leaffold.spark.io.catalog import TableOutput, is_table_name, list_input_files


@pytest.fixture
def schema_name(spark, tmp_path, monkeypatch):
    """Create a schema that holds the table `products`."""
    monkeypatch.chdir(tmp_path)
    name = f"shop_{uuid.uuid4().hex}"
    spark.sql(f"CREATE SCHEMA {name} LOCATION '{tmp_path / 'warehouse'}'")
    spark.createDataFrame(products(200)).write.saveAsTable(f"{name}.products")
    yield name
    spark.sql(f"DROP SCHEMA {name} CASCADE")


@pytest.mark.parametrize("out", ["shop.scores", "main.shop.scores", "main.`my-shop`.`2024`"])
def test_a_dotted_name_is_a_table(out):
    assert is_table_name(out)


@pytest.mark.parametrize(
    "out", ["scores", "./shop.scores", "out/a.b", "s3://a.b", "scores.parquet", "run.2", "lr0.05", "a.b.c.d", "a-b.c"]
)
def test_anything_else_is_a_path(out):
    assert not is_table_name(out)


def test_path_object_or_existing_directory_is_never_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.final").mkdir()
    assert not is_table_name("run.final")
    assert not is_table_name((tmp_path / "shop.scores").relative_to(tmp_path))


def test_predict_reads_and_writes_tables(spark, schema_name, capsys):
    model = fit_core(products(200), booster={"n_estimators": 5}, **PRODUCT_ROLES)
    model.save("model")
    command = [
        "predict",
        "--model=model",
        f"--data={schema_name}.products",
        f"--out=spark_catalog.{schema_name}.scores",
    ]
    cli.run(command)
    assert "no metastore" in capsys.readouterr().err
    with pytest.raises(LeaffoldError, match="already exists"):
        cli.run(command)
    cli.run([*command, "--overwrite"])
    assert_df_equality(
        spark.table(f"{schema_name}.scores").orderBy("product_id"),
        model.predict(spark.table(f"{schema_name}.products")).orderBy("product_id"),
        ignore_nullable=True,
    )
    assert {table.name for table in spark.catalog.listTables(schema_name) if not table.isTemporary} == {
        "products",
        "scores",
    }


def test_a_failed_overwrite_keeps_the_earlier_rows(spark, schema_name):
    table = TableOutput(f"{schema_name}.scores", overwrite=True)
    table.write(spark.range(3))
    with pytest.raises(Exception, match="broken"):
        table.write(spark.range(5).where(F.raise_error("broken").isNull()))
    assert spark.table(f"{schema_name}.scores").count() == 3
    table.write(spark.range(5))
    assert spark.table(f"{schema_name}.scores").count() == 5


def test_user_table_and_input_table_are_never_overwritten(spark, schema_name):
    TableOutput(f"{schema_name}.scores", overwrite=False).write(spark.range(3))
    with pytest.raises(LeaffoldError, match="not written by leaffold"):
        TableOutput(f"{schema_name}.products", overwrite=True).validate(spark.range(1))
    with pytest.raises(LeaffoldError, match="The input reads from"):
        TableOutput(f"{schema_name}.SCORES", overwrite=True).validate(
            spark.table(f"{schema_name}.scores").where("id > 0")
        )


@pytest.mark.parametrize("out", ["run.final", "nowhere.shop.scores"])
def test_unknown_schema_error_shows_how_to_name_a_directory(spark, out):
    with pytest.raises(LeaffoldError, match=f"write ./{out}"):
        TableOutput(out, overwrite=False).validate(spark.range(1))


@pytest.mark.parametrize("outputs", [{"out": "shop.features"}, {"out": "fit", "folder": "files"}])
def test_table_output_and_folder_option_require_each_other(outputs):
    with pytest.raises(LeaffoldError, match="--folder"):
        leaffold.fit(products(10), "clicked", **outputs)


@pytest.mark.slow
def test_stage_command_writes_its_output_to_the_table(spark, schema_name):
    options = [f"--data={schema_name}.products", "--label=clicked", f"--out={schema_name}.scored", "--folder=files"]
    cli.run(["text-features", *options])
    assert_df_equality(
        spark.table(f"{schema_name}.scored"), spark.read.parquet(f"file:{os.getcwd()}/files/text_features")
    )


def test_python_fit_rejects_an_output_directory_that_its_dataframe_reads(spark, schema_name, tmp_path):
    with pytest.raises(LeaffoldError, match="overlap"):
        leaffold.fit(spark.table(f"{schema_name}.products"), "clicked", out=tmp_path / "warehouse", overwrite=True)


def test_stream_has_no_input_files_and_cannot_be_fitted(spark, schema_name):
    stream = spark.readStream.table(f"{schema_name}.products")
    assert list_input_files(stream) == set()
    with pytest.raises(LeaffoldError, match="stream cannot be fitted"):
        leaffold.fit(stream, "clicked", out="fit")
