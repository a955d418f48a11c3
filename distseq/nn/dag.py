"""A model written as a graph of modules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any, Self

from torch.nn import Module, ModuleList

from distseq.nn import dag_views
from distseq.nn.fusion import rowwise
from distseq.nn.tables import leaves, map_leaves, matched

# A node, its source or sources, and the values that nothing later needs. An input node is its own source.
_Step = tuple[int, Any, list[int]]


@rowwise
class DAG(Module):
    """A directed acyclic graph whose nodes are module objects.

    A node with one predecessor gets its value; one with several gets a list, in the order the edges were made.
    Nodes are numbered as they are first mentioned, and their `state_dict` keys start with "nodes.<number>.".
    """

    def __init__(self) -> None:
        super().__init__()
        self.nodes = ModuleList()
        self.edges: list[tuple[int, int]] = []
        self.labels: dict[int, str] = {}
        self.inputs: Any = None  # node numbers, nested as the graph's input is
        self.outputs: Any = None
        self._plan: list[_Step] | None = None

    def connect(self, *nodes: Module) -> Self:
        """Adds an edge from each node to the next."""
        if len(nodes) < 2:
            raise ValueError(f"connect needs 2 or more nodes, got {len(nodes)}")
        self.edges += pairwise([self._number(node) for node in nodes])
        return self

    def set_input(self, nodes: Any) -> Self:
        """A node or a nested table of nodes; the graph's input has the same nesting."""
        self.inputs = map_leaves(self._number, nodes)
        return self

    def set_output(self, nodes: Any) -> Self:
        """A node or a nested table of nodes; the graph's output has the same nesting."""
        self.outputs = map_leaves(self._number, nodes)
        return self

    def set_label(self, node: Module, label: str) -> Self:
        """Names a node in errors, drawings and summaries."""
        self.labels[self._number(node)] = label
        return self

    def forward(self, *inputs: Any) -> Any:
        """Several arguments stand for one tuple."""
        return self._run(inputs, list(self.nodes))

    def to_dot(self) -> str:
        """The graph as Graphviz text."""
        return dag_views.dot(self)

    def _repr_svg_(self) -> str:
        return dag_views.svg(self)

    def summary(self, *inputs: Any) -> str:
        """A table of the nodes and their parameter counts, with output shapes if given an example input."""
        return dag_views.summary(self, inputs)

    def structure(self) -> dict[str, Any]:
        """The arguments of `from_structure`: the nodes, and the rest as numbers and strings."""
        return {
            "nodes": list(self.nodes),
            "edges": [list(edge) for edge in self.edges],
            "inputs": self.inputs,
            "outputs": self.outputs,
            "labels": [self.labels.get(node) for node in range(len(self.nodes))],
        }

    @classmethod
    def from_structure(
        cls,
        nodes: Iterable[Module],
        edges: Iterable[Sequence[int]],
        inputs: Any,
        outputs: Any,
        labels: Iterable[str | None],
    ) -> Self:
        dag = cls()
        dag.nodes.extend(nodes)
        dag.edges = [(source, target) for source, target in edges]
        dag.labels = {node: label for node, label in enumerate(labels) if label is not None}
        dag.inputs, dag.outputs = inputs, outputs
        return dag

    def _name(self, node: int) -> str:
        kind = f"{type(self.nodes[node]).__name__} #{node}"
        return f"{self.labels[node]} ({kind})" if node in self.labels else kind

    def _number(self, node: Module) -> int:
        if not isinstance(node, Module):
            raise TypeError(f"a node must be a module, got {type(node).__name__}")
        self._plan = None
        for number, known in enumerate(self.nodes):
            if known is node:
                return number
        return len(self.nodes.append(node)) - 1

    def _run(self, inputs: tuple[Any, ...], calls: Sequence[Callable[[Any], Any]]) -> Any:
        if self._plan is None:
            self._plan = self._make_plan()
        values: list[Any] = [None] * len(calls)
        given = matched(self.inputs, inputs[0] if len(inputs) == 1 else inputs, "the DAG's input")
        for node, value in zip(leaves(self.inputs), given, strict=True):
            values[node] = value
        try:
            for node, source, finished in self._plan:
                values[node] = calls[node](values[source] if type(source) is int else [values[s] for s in source])
                for done in finished:
                    values[done] = None
        except Exception as error:
            place = f"in DAG node {self._name(node)}"
            if error.args == (str(error),):
                error.args = (f"{error} [{place}]",)
            else:
                error.add_note(place)
            raise
        return map_leaves(values.__getitem__, self.outputs)

    def _predecessors(self) -> dict[int, list[int]]:
        sources: dict[int, list[int]] = {node: [] for node in range(len(self.nodes))}
        for source, target in self.edges:
            sources[target].append(source)
        return sources

    def _order(self) -> list[int]:
        try:
            return list(TopologicalSorter(self._predecessors()).static_order())
        except CycleError as error:
            raise ValueError(f"the DAG has a cycle: {' -> '.join(map(self._name, error.args[1]))}") from None

    def _make_plan(self) -> list[_Step]:
        order, sources = self._order(), self._predecessors()
        if self.inputs is None or self.outputs is None:
            raise ValueError("call set_input and set_output before running a DAG")
        inputs, outputs = leaves(self.inputs), set(leaves(self.outputs))
        faults = {
            "these inputs have predecessors": [node for node in inputs if sources[node]],
            "these nodes have no predecessor, but are not inputs": [
                node for node in order if not sources[node] and node not in inputs
            ],
            "these nodes are inputs more than once": sorted({node for node in inputs if inputs.count(node) > 1}),
        }
        if found := [f"{fault}: {', '.join(map(self._name, nodes))}" for fault, nodes in faults.items() if nodes]:
            raise ValueError(f"in the DAG, {'; '.join(found)}")
        last_reader = {source: node for node in order for source in sources[node] if source not in outputs}
        return [
            (
                node,
                sources[node] if len(sources[node]) > 1 else (sources[node] or [node])[0],
                [source for source in sources[node] if last_reader.get(source) == node],
            )
            for node in order
        ]
