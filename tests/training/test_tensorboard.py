import math
import struct
import time

import numpy as np
import pytest
import toy
from s3_server import s3, s3_endpoint  # noqa: F401
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

import distseq
from distseq.storage import Location
from distseq.training import tensorboard
from distseq.training.events import bytes_up_to, scalars_event

ROWS = toy.sentences(30)
OPTIONS = {"train": ROWS, "valid": ROWS[:8], "workers": 0, "quiet": True, "criterion": "plain"}


def parsed(content):
    """With TensorBoard's own message classes, and both checksums of each record."""
    while content:
        size, size_checksum = struct.unpack("<QI", content[:12])
        event, checksum, rest = content[12 : 12 + size], content[12 + size : 16 + size], content[16 + size :]
        assert (size_checksum, checksum) == (masked_crc32c(content[:8]), struct.pack("<I", masked_crc32c(event)))
        yield Event.FromString(event)
        content = rest


def events(run):
    files = [list(parsed(file.read())) for file in (Location.of(run) / "tensorboard").children()]
    assert all(file[0].file_version == "brain.Event:2" for file in files)
    return [event for file in files for event in file]


def scalars(run, tag):
    return [(event.step, one.simple_value) for event in events(run) for one in event.summary.value if one.tag == tag]


def assert_mirrors(result):
    steps = [record for record in result.history if "step" in record]
    for name in ("loss", "learning_rate", "gradient_norm", "tokens"):
        assert scalars(result, f"train/{name}") == [(record["step"], np.float32(record[name])) for record in steps]
    epochs = [record for record in result.history if "valid" in record]
    accuracies = [(record["after_step"], np.float32(record["valid"]["accuracy"])) for record in epochs]
    assert scalars(result, "valid/accuracy") == accuracies and len(scalars(result, "train/tokens_per_second")) == 2
    assert [record["step"] for record in steps] == list(range(1, result.step + 1))


def fail_at(step):
    def callback(record, model):
        if record.get("step") == step:
            raise ZeroDivisionError

    return callback


def test_events_mirror_the_metrics(tmp_path):
    started = time.time()
    assert_mirrors(distseq.train(toy.task, run=tmp_path, **OPTIONS))
    assert all(started <= event.wall_time <= time.time() for event in events(tmp_path))


def test_each_step_stands_once_after_failures_and_a_torn_write(tmp_path):
    for step, checkpoint_every in ((2, None), (4, 2), (4, 2)):
        with pytest.raises(ZeroDivisionError):
            distseq.train(
                toy.task, run=tmp_path, checkpoint_every=checkpoint_every, callbacks=[fail_at(step)], **OPTIONS
            )
        assert [logged for logged, _ in scalars(tmp_path, "train/loss")] == list(range(1, step + 1))
    distseq.train(toy.task, run=tmp_path, max_steps=6, **OPTIONS)
    with max((tmp_path / "tensorboard").iterdir()).open("ab") as file:
        file.write(scalars_event(0, 6, {"train/loss": 0})[:-3])
    assert_mirrors(distseq.train(toy.task, run=tmp_path, **OPTIONS))
    assert [event.step for event in events(tmp_path) if event.session_log.status == SessionLog.START] == [1, 3, 7]


def test_events_appear_between_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard, "SECONDS_BETWEEN_WRITES", 0)
    seen = []

    def watch(record, model):
        deadline = time.monotonic() + 10
        while not any(file.stat().st_size for file in tmp_path.glob("tensorboard/*")) and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append((scalars(tmp_path, "train/tokens"), (tmp_path / "checkpoints").exists(), record["tokens"]))

    distseq.train(toy.task, run=tmp_path, max_steps=1, callbacks=[watch], **OPTIONS)
    [(written, has_checkpoint, tokens)] = seen
    assert written == [(1, tokens)] and not has_checkpoint


def test_a_resume_on_an_object_store(s3):  # noqa: F811
    with pytest.raises(ZeroDivisionError):
        distseq.train(toy.task, run=s3.uri("run"), checkpoint_every=2, callbacks=[fail_at(3)], **OPTIONS)
    assert_mirrors(distseq.train(toy.task, run=s3.uri("run"), **OPTIONS))


@pytest.mark.parametrize("step", [0, 127, 128, 2**40])
def test_any_step_tag_and_number_is_encoded(step):
    values = {"é" * 200: 1.5, "large": 1e300, "small": -math.inf, "nan": math.nan}
    content = scalars_event(12.5, step, values)
    [event] = parsed(content)
    assert (event.wall_time, event.step, [one.tag for one in event.summary.value]) == (12.5, step, list(values))
    np.testing.assert_equal([one.simple_value for one in event.summary.value], [1.5, math.inf, -math.inf, math.nan])
    assert (bytes_up_to(step, content), bytes_up_to(step - 1, content)) == (len(content), 0)
