import random
import weakref
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import BatchNorm1d, Identity, Linear, Module, ReLU, Sequential, Tanh, Threshold
from torch.testing import assert_close

from distseq import Ragged, nn


def test_reference_two_inputs_and_two_outputs():
    first, second, add, relu, threshold = Linear(4, 2), Linear(4, 2), nn.CAddTable(), ReLU(), Threshold(10, 0)
    for value, layer in enumerate((first, second), 1):
        for parameter in layer.parameters():
            torch.nn.init.constant_(parameter, value)
    dag = nn.DAG().connect(first, add, relu).connect(second, add, threshold)
    dag.set_input([first, second]).set_output((relu, threshold))
    inputs = [torch.tensor(x, requires_grad=True) for x in ([0.1, 0.2, -0.3, -0.4], [0.5, 0.4, -0.2, -0.1])]
    outputs = dag(inputs)
    assert isinstance(outputs, tuple)
    assert_close(outputs, torch.tensor([[3.8, 3.8], [0, 0]]).unbind(), atol=1e-6, rtol=0)
    torch.autograd.backward(outputs, torch.tensor([[1.0, 2], [3, 4]]).unbind())
    assert [x.grad.tolist() for x in inputs] == [[3] * 4, [6] * 4]


def test_reference_table_with_two_successors():
    split, select = nn.SplitTable(0), nn.SelectTable(0)
    x = torch.tensor([[1.0, 2, 3], [4, 2, 7]], requires_grad=True)
    rows, first = nn.DAG().connect(split, select).set_input(split).set_output([split, select])(x)
    torch.autograd.backward([*rows, first], torch.tensor([[2.0, 7, 8], [1, 5, 3], [5, 4, 10]]).unbind())
    assert x.grad.tolist() == [[7, 11, 18], [1, 5, 3]]


@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(0, 8))
def test_random_graphs_equal_direct_evaluation(seed, roots, others):
    rng, dag = random.Random(seed), nn.DAG()
    nodes = [Linear(2, 2) for _ in range(roots)]
    inputs = [Ragged(torch.randn(3, 2, requires_grad=True), [2, 0, 1]) for _ in nodes]
    values, edges = [node(x) for node, x in zip(nodes, inputs, strict=True)], []
    for _ in range(others):
        sources = rng.choices(range(len(nodes)), k=rng.randint(1, 3))
        is_merge = len(sources) > 1
        node = Sequential(nn.JoinTable(-1) if is_merge else Tanh(), Linear(2 * len(sources), 2))
        values.append(node([values[source] for source in sources] if is_merge else values[sources[0]]))
        edges.append([(nodes[source], node) for source in sources])
        nodes.append(node)
    for incoming in rng.sample(edges, len(edges)):
        for edge in incoming:
            dag.connect(*edge)
    outputs = rng.choices(range(len(nodes)), k=3)
    dag.set_input(nodes[:roots]).set_output([nodes[output] for output in outputs])
    results = [[y.flat for y in dag(inputs)], [values[output].flat for output in outputs]]
    assert_close(*results)
    leaves = [*(x.flat for x in inputs), *dag.parameters()]
    assert_close(*(torch.autograd.grad(sum(result).sum(), leaves, materialize_grads=True) for result in results))


def test_nested_inputs_and_several_arguments():
    a, b, c, subtract = Identity(), Identity(), Identity(), nn.CSubTable()
    dag = nn.DAG().connect(b, subtract).connect(a, subtract).set_input([{"a": a, "b": b}, c])
    dag.set_output({"difference": subtract, "rest": (c,)})
    assert dag([{"b": 5, "a": 1}, 7]) == dag({"a": 1, "b": 5}, 7) == {"difference": 4, "rest": (7,)}
    with pytest.raises(ValueError, match=r"dict with the keys \['a', 'b'\], got the keys \['a'\]"):
        dag({"a": 1}, 7)


def test_keys_are_deterministic_and_the_graph_may_grow():
    a, b = Linear(1, 2), Linear(2, 3, bias=False)
    dag = nn.DAG().set_input(a).set_output(a)
    assert dag(torch.ones(1)).shape == (2,)
    assert dag.connect(a, b).set_output(b).set_label(b, "head")(torch.ones(1)).shape == (3,)
    assert list(dag.state_dict()) == ["nodes.0.weight", "nodes.0.bias", "nodes.1.weight"]


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (["ab", "bc", "cb"], r"cycle: b \(.*c \("),
        (["ab", "cb"], r"not inputs: c \("),
        (["ab", "ca"], r"inputs have predecessors: a \("),
    ],
)
def test_faults_name_their_nodes(edges, message):
    dag, nodes = nn.DAG(), {name: Identity() for name in "abc"}
    for name, node in nodes.items():
        dag.set_label(node, name)
    for source, target in edges:
        dag.connect(nodes[source], nodes[target])
    with pytest.raises(ValueError, match=message):
        dag.set_input(nodes["a"]).set_output(nodes["b"])(1)


def test_an_error_keeps_its_type_and_names_the_node():
    a, b = Linear(2, 3), Linear(2, 3)
    dag = nn.DAG().connect(a, b).set_input(a).set_output(b).set_label(b, "head")
    with pytest.raises(RuntimeError) as caught:
        dag(torch.ones(1, 2))
    assert str(caught.value).endswith("[in DAG node head (Linear #1)]")


def test_values_are_freed_after_their_last_use():
    class Probe(Module):
        def forward(self, x):
            seen.append(weakref.ref(x))
            alive.append(sum(reference() is not None for reference in seen))
            return x + 1

    seen, alive, nodes = [], [], [Probe() for _ in range(5)]
    nn.DAG().connect(*nodes).set_input(nodes[0]).set_output(nodes[-1])(torch.ones(1))
    assert alive == [1, 2, 2, 2, 2]


def test_labels_stay_text_in_drawings():
    a, b = Identity(), Tanh()
    dag = nn.DAG().connect(a, b).set_input(a).set_label(b, '"];\\N\n<b>&lt;')
    assert r'n1 [label="\"];\\N <b>&amp;lt; (Tanh #1)"];' in dag.to_dot()
    assert "n0 -> n1;" in dag.to_dot()
    texts = [element.text for element in ElementTree.fromstring(dag._repr_svg_()) if element.tag.endswith("text")]
    assert texts == ["Identity #0", '"];\\N <b>&lt; (Tanh #1)']


def test_summary_has_shapes_and_counts_and_changes_nothing():
    linear, norm, pool = Linear(2, 1000), nn.MapReduce(BatchNorm1d(1000)), nn.Reduce("max")
    dag = nn.DAG().connect(linear, norm, pool).set_input(linear).set_output(pool)
    assert [" ".join(line.split()) for line in dag.summary(Ragged(torch.ones(3, 2), [1, 2])).splitlines()[1:]] == [
        "Linear #0 input [2, *, 1000] 3,000",
        "MapReduce #1 #0 [2, *, 1000] 2,000",
        "Reduce #2 #1 [2, 1000] 0",
        "Total 5,000",
    ]
    assert norm.mapper.training
    assert norm.mapper.num_batches_tracked == 0
