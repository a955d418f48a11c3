"""Reading, evaluating and predicting on one Ray cluster of two nodes."""

import os
import sys
from contextlib import closing, suppress
from subprocess import DEVNULL, Popen, TimeoutExpired
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pytest
import ray
import ray.data
import toy
from corpora import corpus_of, tagging_shards
from source_files import rows_of

import distseq
from distseq import InputError
from distseq.api import model as model_module
from distseq.api.reading import open_corpus
from distseq.cluster.engine import RayEngine
from distseq.cluster.session import connected
from distseq.options import Resources
from distseq.read_options import ReadOptions
from distseq.storage import Location
from distseq.training.engine import Engine

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]
ROWS = [row | {"id": place} for place, row in enumerate(toy.sentences(7, seed=2))]
HERE = {"workers": 0, "quiet": True}


@pytest.fixture(scope="module")
def cluster():
    with connected(embedded_cpus=2), TemporaryDirectory() as folder:
        flags = f"--address {ray.get_runtime_context().gcs_address} --num-cpus 1 --object-store-memory 100000000"
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", *flags.split(), "--temp-dir", folder]
        several_nodes = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        with Popen([*command, "--node-ip-address=127.0.0.3", "--block"], stdout=DEVNULL, env=several_nodes) as node:
            try:
                while ray.cluster_resources().get("CPU", 0) < 3:
                    with pytest.raises(TimeoutExpired):
                        node.wait(0.2)
                yield
            finally:
                for process in [*psutil.Process(node.pid).children(recursive=True), node]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return distseq.train(toy.task, train=toy.sentences(40), run=tmp_path_factory.mktemp("run"), **HERE)


def test_ray_data_gives_the_fields_and_shards_of_one_process(tmp_path):
    files = [toy.write(tmp_path / f"{seed}.jsonl", toy.sentences(count, seed)) for seed, count in enumerate([30, 1, 9])]
    fields, shards = tagging_shards(corpus_of(files, tmp_path / "here"))
    with closing(RayEngine(Resources(), Location.of(tmp_path / "run"))) as engine:
        assert os.getpid() not in engine.map(lambda _: os.getpid(), range(2))
        their_fields, their_shards = tagging_shards(corpus_of(files, tmp_path / "there", engine.map))
        assert (their_fields, their_shards.shards) == (fields, shards.shards)
        toy.write(files[2], [ROWS[0], {"tokens": [None]}])
        with pytest.raises(InputError, match=r"^\S+2\.jsonl, line 2, column 'tokens': a value is missing \(null\)$"):
            tagging_shards(corpus_of(files, tmp_path / "there", engine.map))


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_seven_rows_give_one_metric_and_seven_predictions_in_order(run, workers, monkeypatch):
    monkeypatch.setattr(model_module, "CHUNK_TOKENS", 8)  # so that every worker gets some
    assert distseq.evaluate(run, ROWS, workers=workers) == pytest.approx(distseq.evaluate(run, ROWS, **HERE), abs=1e-9)
    predicted = distseq.predict(run, ROWS, workers=workers)
    assert predicted["id"].to_pylist() == list(range(7))
    assert predicted["prediction"].to_pylist() == distseq.load(run).predict(ROWS)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_path_that_a_node_cannot_see_is_refused_with_the_cure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    private = "/proc/self/cwd"  # another folder in each process, like a disk that is not shared
    data = toy.write(tmp_path / "rows.jsonl", ROWS)
    with pytest.raises(InputError, match=f"cannot see {private}/rows.jsonl. Put the data in .* s3://"):
        distseq.train(toy.task, train=f"{private}/rows.jsonl", run=tmp_path / "run", workers=2)
    with pytest.raises(InputError, match=f"cannot see {private}/cache. Give --run and --cache"):
        distseq.train(toy.task, train=data, run=tmp_path / "run", cache=f"{private}/cache", workers=2)


def test_a_run_resumes_on_other_blocks_and_predicts_a_lazy_dataset(tmp_path):
    rows, run, touched = (
        [row | {"id": id} for id, row in enumerate(toy.sentences(30))],
        tmp_path / "run",
        tmp_path / "x",
    )
    dataset = ray.data.from_items(rows, override_num_blocks=4)
    distseq.train(toy.task, train=dataset, run=run, max_steps=2, **HERE)
    distseq.train(toy.task, train=ray.data.from_items(rows, override_num_blocks=3), run=run, **HERE)
    toy.assert_same_run(run, distseq.train(toy.task, train=rows, run=tmp_path / "listed", **HERE), tolerance=0)

    def unlabelled(block):
        touched.touch()
        return block.drop_columns("tags")

    predicted = distseq.predict(run, dataset.map_batches(unlabelled, batch_format="pyarrow"), workers=1)
    assert isinstance(predicted, ray.data.Dataset) and not touched.exists()
    assert predicted.take_all() == distseq.predict(run, rows, **HERE).drop_columns("tags").to_pylist()
    assert not dataset.context.execution_options.preserve_order


def test_tensor_columns_of_a_dataset_become_lists():
    steps = [np.full((length, 2), length, np.float32) for length in (3, 1, 2)]
    dataset = ray.data.from_items([{"ragged": row, "fixed": row[:1]} for row in steps], override_num_blocks=2)
    source = open_corpus(dataset, ReadOptions(), Engine(Resources())).source
    assert rows_of(source) == [{"ragged": row.tolist(), "fixed": row[:1].tolist()} for row in steps]
