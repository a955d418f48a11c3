"""What a run stores is data, and loading it runs no code."""

from collections import Counter

import pytest
import torch
import toy
from hypothesis import given
from hypothesis import strategies as st

import distseq
from distseq.storage import Location
from distseq.training.tensor_files import dump_tree, load_tree, read_record, write_record

plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
trees = st.recursive(
    plain | st.lists(st.integers(0, 3)).map(Counter),
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers() | st.sampled_from(["tensor", "a"]), inner)
    ),
    max_leaves=8,
)


@given(trees)
def test_state_keeps_its_values_and_types(tree):
    assert repr(load_tree(*dump_tree(tree))) == repr(tree)


def test_tied_and_transposed_tensors_are_stored():
    weight = torch.randn(2, 3)
    tree = {"a": weight, "b": [weight, weight.t()]}
    torch.testing.assert_close(load_tree(*dump_tree(tree)), tree, rtol=0, atol=0)


@pytest.mark.parametrize("task", [toy.task, toy.two_heads, toy.language])
def test_a_model_of_public_modules_loads_without_its_code(tmp_path, task):
    rows = toy.sentences(20)
    distseq.train(task, train=rows, run=tmp_path, max_steps=2)
    assert distseq.evaluate(tmp_path, rows) == distseq.evaluate(tmp_path, rows, task=task)
    suffixes = {path.suffix for path in tmp_path.rglob("*.*") if path.parent.name != "tensorboard"}
    assert suffixes <= {".json", ".jsonl", ".safetensors", ".lock", ""}


def hooked(data):
    task = toy.task(data)
    task.model[-1].register_forward_hook(lambda module, inputs, output: -output)
    return task


def altered(data):
    task = toy.task(data)
    task.model[-1].weight = torch.nn.Parameter(torch.zeros(4, 12))
    task.model[-1].bias = torch.nn.Parameter(torch.zeros(4))
    task.criterion = torch.nn.CrossEntropyLoss()
    return task


@pytest.mark.parametrize(
    ("task", "part"), [(lambda data: toy.task(data, trap="branch"), "Trap"), (hooked, "a hook"), (altered, "changed")]
)
def test_any_other_model_asks_for_its_task(tmp_path, task, part):
    rows = toy.sentences(20)
    distseq.train(task, train=rows, run=tmp_path, max_steps=2)
    with pytest.raises(distseq.InputError, match=f"{part}.*--task"):
        distseq.load(tmp_path)
    assert distseq.evaluate(tmp_path, rows, task=task)["rows"] == 20


@pytest.mark.parametrize("name", ["pathlib.Path", "torch.load", "distseq.train", "torch.nn.functional", "distseq.Task"])
def test_a_run_can_name_only_public_modules(tmp_path, name):
    distseq.train(toy.task, train=toy.sentences(20), run=tmp_path, max_steps=1)
    file = Location.of(tmp_path / "model.json")
    write_record(file, read_record(file) | {"task": {"class": name, "id": 0, "arguments": {}}})
    with pytest.raises(distseq.InputError, match="not a public class"):
        distseq.load(tmp_path)
