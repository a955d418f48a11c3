import sys

import pytest
import torch
import toy

import distseq

pyspark = pytest.importorskip("pyspark")
QUICK = {"workers": 0, "quiet": True}


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",  # for a quick start
        "spark.ui.enabled": "false",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        with pyspark.sql.SparkSession.builder.master("local[1]").config(map=settings).getOrCreate() as session:
            yield session


def linear(data):
    features, labels = data.floats("features", vectors=True), data.labels("label")
    return distseq.Task(
        model=torch.nn.Linear(len(features), len(labels)),
        criterion=torch.nn.CrossEntropyLoss(),
        inputs=features,
        targets=labels,
        defaults={"epochs": 3, "batch_tokens": 8, "learning_rate": 0.5},
    )


def sentences(spark, partitions):
    tokens = "transform(sequence(0, id % 5), n -> concat('w', (id + n) % 7)) AS tokens"
    tags = "transform(sequence(0, id % 5), n -> substr('ABC', (id + n) % 7 % 3 + 1, 1)) AS tags"
    return spark.range(0, 40, 1, partitions).selectExpr("id", tokens, tags)


def test_a_run_resumes_on_other_partitions_and_predicts_a_lazy_dataframe(spark, tmp_path):
    frame, run = sentences(spark, 3), tmp_path / "run"
    rows = [row.asDict() for row in frame.collect()]
    distseq.train(toy.task, train=frame, run=run, max_steps=2, **QUICK)
    distseq.train(toy.task, train=sentences(spark, 2), run=run, **QUICK)
    toy.assert_same_run(run, distseq.train(toy.task, train=rows, run=tmp_path / "listed", **QUICK), tolerance=0)
    assert distseq.evaluate(run, frame, **QUICK) == distseq.evaluate(run, rows, **QUICK)

    spark.sparkContext.setJobGroup("predict", "")
    predicted = distseq.predict(run, frame.drop("tags"))
    assert not spark.sparkContext.statusTracker().getJobIdsForGroup("predict")
    assert predicted.schema.simpleString() == "struct<id:bigint,tokens:array<string>,prediction:array<string>>"
    expected = distseq.predict(run, rows, **QUICK).select(predicted.columns)
    assert [row.asDict() for row in predicted.collect()] == expected.to_pylist()

    with pytest.raises(distseq.InputError, match="the DataFrame has no column 'tokens'; did you mean 'token'"):
        distseq.predict(run, frame.withColumnRenamed("tokens", "token"))
    with pytest.raises(distseq.InputError, match="the DataFrame has no rows"):
        distseq.evaluate(run, frame.where("id < 0"), **QUICK)
    with pytest.raises(distseq.InputError, match="the DataFrame, index 33, column 'tokens': a value is missing"):
        distseq.evaluate(run, frame.selectExpr("if(id = 33, null, tokens) AS tokens", "tags"), **QUICK)


def test_dense_and_sparse_ml_vectors_go_in_and_come_back(spark, tmp_path):
    from pyspark.ml.linalg import Vectors

    rows = [(Vectors.dense(n + 1, 0, 0), 0) if n % 2 else (Vectors.sparse(3, {2: n + 9}), 1) for n in range(16)]
    frame = spark.createDataFrame(rows, ["features", "label"])
    run = distseq.train(linear, train=frame, run=tmp_path, **QUICK)
    predicted = distseq.predict(run, frame)
    assert predicted.schema["features"] == frame.schema["features"]
    assert [tuple(row) for row in predicted.collect()] == [(vector, label, label) for vector, label in rows]


def test_a_long_dataframe_is_grouped(spark, tmp_path):
    frame = spark.range(0, 12, 1, 2).selectExpr("id % 3 AS user", "-id AS time", "id AS tokens", "id % 3 AS tags")
    run = distseq.train(toy.task, train=frame, run=tmp_path, group_by="user", order_by="time", **QUICK)
    predicted = distseq.predict(run, frame.drop("tags"), **QUICK).collect()
    tokens = [[9, 6, 3, 0], [10, 7, 4, 1], [11, 8, 5, 2]]
    assert [row.tokens for row in predicted] == tokens
    assert [row.prediction for row in predicted] == distseq.load(run).predict({"tokens": tokens})
