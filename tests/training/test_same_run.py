"""The same run on any number of processes."""

from functools import partial

import pytest
import torch
import toy
from ranks import make_job, on_ranks, train_on

import distseq
from distseq.training.loop import train_loop


def compare(tmp_path, size, task=toy.task, *, theirs=None, **arguments):
    """Trains in this process and on `size` processes, and checks that the runs agree to float64 rounding."""
    distseq.train(task, run=tmp_path / "one", workers=0, **arguments)
    outcome = train_on(size, task, run=tmp_path / "many", **arguments | (theirs or {}))
    toy.assert_same_run(tmp_path / "one", tmp_path / "many")
    return outcome


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {"criterion": "weighted"}),
        (3, {"criterion": "ignoring", "theirs": {"micro_batch_tokens": 7}}),
        (2, {"optimizer": "sgd", "sparse": True}),
        (2, {"optimizer": "lbfgs", "schedule": "none", "max_steps": 3}),
        (3, {"task": toy.two_heads, "theirs": {"micro_batch_tokens": 7}}),
    ],
)
def test_criteria_and_optimizers(tmp_path, size, options):
    compare(tmp_path, size, train=toy.sentences(40), valid=toy.sentences(7, 1), **options)


def test_the_update_is_the_gradient_of_torchs_own_mean(tmp_path):
    rows = [toy.sentence(["w0", "w1"]), toy.sentence(toy.WORDS[:10] * 20)]
    options = {"criterion": "weighted", "optimizer": "sgd", "schedule": "none", "dropout": 0.0, "batch_tokens": 202}
    task, loader = distseq.prepare(toy.task, train=rows, **options)
    [step] = loader.epoch(0)
    task.network.double()
    task.criterion(task.model(task.inputs_of(step.share)).flat, task.targets_of(step.share).flat).backward()
    expected = {name: weight - weight.grad for name, weight in task.network.named_parameters()}

    options |= {"train": rows, "epochs": 1, "clip_norm": 0}
    train_on(2, toy.task, run=tmp_path / "ranks", **options)  # 2 tokens on one rank, 200 on the other
    distseq.train(toy.task, run=tmp_path / "micro", micro_batch_tokens=200, **options)
    for run in ("ranks", "micro"):
        trained = toy.weights(tmp_path / run)
        torch.testing.assert_close({name: trained[name] for name in expected}, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("size", "files"), [(3, [1]), (2, [5]), (2, [30, 10])])
def test_each_row_is_used_once(tmp_path, size, files):
    for number, count in enumerate(files):
        toy.write(tmp_path / f"{number}.jsonl", [toy.sentence(toy.WORDS[: 3 + row % 5]) for row in range(count)])
    compare(tmp_path, size, train=str(tmp_path / "*.jsonl"), epochs=1)
    tokens = sum(3 + row % 5 for count in files for row in range(count))
    assert sum(step["tokens"] for step in toy.steps(tmp_path / "many")) == tokens

    job = make_job(toy.task, train=str(tmp_path / "*.jsonl"), run=tmp_path / "other")

    def rows_of(worker):
        loader = job.task.loader(job.train, worker.group, batch_tokens=40)
        return [row for step in loader.epoch(0) for row in step.share.rows.tolist()]

    assert sorted(row for rows, _ in on_ranks(size, rows_of) for row in rows) == list(range(sum(files)))


def test_labels_ignored_on_one_rank(tmp_path):
    rows = [toy.sentence(toy.WORDS[:6]), toy.sentence(toy.WORDS[6:], ["_"] * 6)]
    compare(tmp_path, 2, train=rows, criterion="plain")
    assert all(step["loss"] > 0 for step in toy.steps(tmp_path / "many"))


@pytest.mark.parametrize("criterion", ["plain", "summed"])
def test_labels_ignored_on_all_ranks_make_no_update(tmp_path, criterion):
    rows = [toy.sentence(toy.WORDS * 2)] + [toy.sentence(toy.WORDS[:4], ["_"] * 4)] * 8
    options = {"criterion": criterion, "optimizer": "decaying", "batch_tokens": 8, "checkpoint_every": 1}
    compare(tmp_path, 2, train=rows, keep_checkpoints=20, **options)
    for step in toy.steps(tmp_path / "many")[1:]:
        before, after = (toy.weights(tmp_path / "many", step["step"] + shift) for shift in (-1, 0))
        assert all(map(torch.equal, before.values(), after.values())) == (not step["loss"]) == (step["tokens"] < 24)
        assert all(weight.isfinite().all() for weight in after.values())


def test_a_nan_on_one_rank_is_skipped_by_all_and_reported_with_its_row(tmp_path):
    rows = toy.sentences(30)
    rows[17] = toy.sentence(["w1", "trap"])
    _, warnings = compare(tmp_path, 2, train=toy.write(tmp_path / "rows.jsonl", rows), trap="nan", epochs=1)
    [skipped] = [step for step in toy.steps(tmp_path / "many") if "skipped_rows" in step]
    assert (skipped["skipped_rows"], skipped["loss"]) == ([17], None)
    assert len(warnings) == 1 and f"step {skipped['step']}" in warnings[0] and "rows.jsonl, line 18" in warnings[0]
    assert all(weight.isfinite().all() for weight in toy.weights(tmp_path / "many").values())


def test_a_run_of_nans_stops_training(tmp_path):
    job = make_job(toy.task, train=[toy.sentence(["w1", "trap", "w2"])] * 200, run=tmp_path, trap="nan")
    for error, _ in on_ranks(2, partial(train_loop, job)):
        assert isinstance(error, distseq.TrainingError) and "5 steps in a row" in str(error)


def test_a_branch_that_one_rank_or_none_uses(tmp_path):
    arguments = {"train": [*toy.sentences(30), toy.sentence(["trap"])], "trap": "branch", "optimizer": "decaying"}
    compare(tmp_path, 2, **arguments)
    initial, trained = distseq.prepare(toy.task, **arguments)[0].network.state_dict(), toy.weights(tmp_path / "many")
    assert torch.equal(trained["model.never.weight"], initial["model.never.weight"].double())
    assert not torch.allclose(trained["model.branch.weight"], initial["model.branch.weight"].double())


def test_ranks_with_opposite_validation_trends_stop_together(tmp_path):
    tokens = ["w1"] * 8
    valid = [toy.sentence(tokens, ["A"] + ["B"] * 7), toy.sentence(tokens, ["C"] * 8)]  # right, and wrong
    reason, _ = compare(tmp_path, 2, train=toy.sentences(60), valid=valid, monitor="loss", patience=2, epochs=40)
    assert reason == "patience"


def test_a_run_saved_on_two_goes_on_with_three(tmp_path):
    arguments = {"train": toy.sentences(60), "valid": toy.sentences(9, 1)}
    train_on(2, toy.task, run=tmp_path / "many", max_steps=5, **arguments)
    compare(tmp_path, 3, **arguments)


def test_streams_keep_their_state_across_ranks_and_resumes(tmp_path):
    arguments = {"train": toy.sentences(30), "valid": toy.sentences(9, 1), "streams": 4}
    train_on(3, toy.language, run=tmp_path / "many", max_steps=4, **arguments)
    compare(tmp_path, 2, toy.language, theirs={"micro_batch_tokens": 5}, **arguments)


def test_truncated_chunks_give_the_forward_pass_of_the_whole(tmp_path):
    # 41 tokens in 2 streams of chunks of 5: one rank has 5 chunks, one has 4 and one has none.
    rows = [toy.sentence((toy.WORDS * 4)[:40])]
    arguments = {"train": rows, "valid": rows, "streams": 2, "batch_tokens": 10, "epochs": 1}
    compare(tmp_path, 3, toy.language, **arguments)
    task = distseq.load(tmp_path / "many").task
    ids = torch.tensor([1, *(task.targets.vocabulary.index(token) for token in rows[0]["tokens"]), 1])
    inputs, targets = (distseq.Ragged(part, [20, 21]) for part in (ids[:-1], ids[1:]))
    whole = task.criterion(task.model(inputs), targets).item()
    assert toy.records(tmp_path / "many")[-1]["valid"]["loss"] == pytest.approx(whole, abs=1e-12)


def test_running_out_of_memory_splits_the_micro_batch(tmp_path):
    arguments = {"train": toy.sentences(40), "valid": toy.sentences(9, 1)}
    distseq.train(toy.task, run=tmp_path / "roomy", trap="branch", **arguments)
    with pytest.warns(UserWarning, match="out of memory"):
        distseq.train(toy.task, run=tmp_path / "tight", trap="memory", **arguments)
    toy.assert_same_run(tmp_path / "roomy", tmp_path / "tight")
    with pytest.raises(RuntimeError, match="allocate memory"):  # one row cannot be split
        distseq.train(toy.task, run=tmp_path / "hopeless", trap="memory", train=[toy.sentence(toy.WORDS * 2)])


@pytest.mark.cuda
@pytest.mark.parametrize("task", [toy.task, toy.two_heads, toy.language])
def test_a_gpu_gives_the_run_of_a_cpu(tmp_path, task):
    for device in ("cpu", "cuda"):
        distseq.train(task, train=toy.sentences(40), run=tmp_path / device, workers=0, device=device)
    toy.assert_same_run(tmp_path / "cpu", tmp_path / "cuda", 1e-7)
