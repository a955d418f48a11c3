"""A DAG as Graphviz text, as a picture and as a table."""

from __future__ import annotations

import html
from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from distseq.nn.tables import elements, is_table, leaves

if TYPE_CHECKING:
    from distseq.nn.dag import DAG

_BOX_HEIGHT, _LEVEL_HEIGHT, _LETTER_WIDTH, _GAP = 28, 64, 7.3, 24


def dot(dag: DAG) -> str:
    """Inputs and outputs are bold. Edges into a merge carry their place in its list."""
    lines = ["digraph {", "  node [shape=box];"]
    for node in range(len(dag.nodes)):
        # Graphviz reads backslash escapes and HTML entities in a quoted label.
        label = _printable(dag._name(node)).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        lines.append(f'  n{node} [label="{label}"{", style=bold" * _is_end(dag, node)}];')
    for node, sources in dag._predecessors().items():
        for place, source in enumerate(sources):
            lines.append(f"  n{source} -> n{node}{f' [label={place}]' * (len(sources) > 1)};")
    return "\n".join([*lines, "}", ""])


def svg(dag: DAG) -> str:
    """A layered drawing that needs no Graphviz."""
    sources, levels, rows = dag._predecessors(), dict[int, int](), defaultdict[int, list[int]](list)
    for node in dag._order():
        levels[node] = max((levels[source] + 1 for source in sources[node]), default=0)
        rows[levels[node]].append(node)
    names = {node: _printable(dag._name(node)) for node in levels}
    box = _LETTER_WIDTH * max(map(len, names.values()), default=0) + _GAP
    width = (box + _GAP) * (max(map(len, rows.values()), default=0) + 1)
    tops = {
        node: (width / 2 + (box + _GAP) * (place - (len(row) - 1) / 2), level * _LEVEL_HEIGHT + 2)
        for level, row in rows.items()
        for place, node in enumerate(row)
    }
    parts = []
    for source, target in dag.edges:
        (x0, y0), (x1, y1) = tops[source], tops[target]
        bend = box * (levels[target] > levels[source] + 1)  # around the levels that it skips
        middle = f"{(x0 + x1) / 2 + 1.2 * bend:.0f} {(y0 + y1 + _BOX_HEIGHT) // 2}"
        curve = f"M{x0:.0f} {y0 + _BOX_HEIGHT}Q{middle} {x1:.0f} {y1}"
        parts.append(f'<path d="{curve}" fill="none" stroke="gray" marker-end="url(#dag-arrow)"/>')
    for node, (x, y) in tops.items():
        parts.append(
            f'<rect x="{x - box / 2:.0f}" y="{y}" width="{box:.0f}" height="{_BOX_HEIGHT}" rx="4" fill="white" '
            f'stroke="gray" stroke-width="{1 + 2 * _is_end(dag, node)}"/>'
            f'<text x="{x:.0f}" y="{y + 18}">{html.escape(names[node])}</text>'
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{len(rows) * _LEVEL_HEIGHT}" '
        'font-family="monospace" font-size="12" text-anchor="middle">'
        '<marker id="dag-arrow" markerWidth="8" markerHeight="8" refX="8" refY="4" orient="auto">'
        f'<path d="M0 0L8 4L0 8z" fill="gray"/></marker>{"".join(parts)}</svg>'
    )


def summary(dag: DAG, inputs: tuple[Any, ...]) -> str:
    shapes, sources = _shapes(dag, inputs) if inputs else {}, dag._predecessors()
    rows = [("Node", "From", "Output" if inputs else "", "Parameters")]
    for node in dag._order():
        origin = ", ".join(f"#{source}" for source in sources[node]) or "input"
        rows.append((_printable(dag._name(node)), origin, shapes.get(node, ""), _parameters(dag.nodes[node])))
    rows.append(("Total", "", "", _parameters(dag)))
    a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(f"{name:{a}}  {origin:{b}}  {shape:{c}}  {count:>{d}}" for name, origin, shape, count in rows)


def _shapes(dag: DAG, inputs: tuple[Any, ...]) -> dict[int, str]:
    """From a run in eval mode, which changes no running statistics and draws no random numbers."""
    shapes, modes = {}, {module: module.training for module in dag.modules()}

    def record(node: int, value: Any) -> Any:
        output = dag.nodes[node](value)
        shapes[node] = _shape(output)
        return output

    try:
        with torch.no_grad():
            dag.eval()._run(inputs, [partial(record, node) for node in range(len(dag.nodes))])
    finally:
        for module, training in modes.items():
            module.training = training
    return shapes


def _shape(value: Any) -> str:
    if is_table(value):
        return f"({', '.join(map(_shape, elements(value)))})"
    if not hasattr(value, "shape"):
        return type(value).__name__
    return f"[{', '.join('*' if size is None else str(size) for size in value.shape)}]"


def _parameters(module: torch.nn.Module) -> str:
    return f"{sum(parameter.numel() for parameter in module.parameters()):,}"


def _is_end(dag: DAG, node: int) -> bool:
    return node in leaves([dag.inputs, dag.outputs])


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
