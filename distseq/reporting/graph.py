"""A model's structure, from the outline that every run stores. It needs none of the model's code."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

from markupsafe import Markup
from torch.nn import Module

from distseq.nn import DAG, dag_views

_DEEPEST = 24
_UNREMARKABLE = ("None", "False", "0.0")


@dataclass
class Part:
    name: str
    kind: str
    settings: dict[str, str] = field(default_factory=dict)
    weights: int = 0  # with those of its parts
    parts: list[Part] = field(default_factory=list)
    drawing: Markup | None = None

    @property
    def layout(self) -> str:
        """How data passes through its parts. Any other module may call them in any order."""
        return {"Sequential": "chain", "ConcatTable": "branches", "ParallelTable": "branches"}.get(self.kind, "list")


def model_parts(outline: dict[str, Any]) -> list[Part]:
    """The model, and the criterion if it is a module."""
    parts, edges = {"": Part("", "")}, {}
    for key, value in outline.items():
        parent, _, name = key.rpartition(".")
        path, is_setting, setting = key.rpartition(":")
        if is_setting and path in parts and "." not in setting:
            if setting == "edges" and value.startswith("{"):
                edges[path] = json.loads(value)
            elif value not in _UNREMARKABLE:
                parts[path].settings[setting] = value
        elif value.startswith("["):
            for depth in range(1, key.count(".") + 1):
                if owner := parts.get(".".join(key.split(".")[:depth])):
                    owner.weights += math.prod(int(size) for size in json.loads(value))
        elif key and parent in parts and key.count(".") < _DEEPEST:
            parts[key] = Part(name, value)
            parts[parent].parts.append(parts[key])
    for path, structure in edges.items():
        if nodes := parts.get(f"{path}.nodes"):
            parts[path].parts, parts[path].drawing = nodes.parts, _drawing(nodes.parts, structure)
            for node in nodes.parts:
                node.name = f"#{node.name}"
    return parts[""].parts


def _drawing(nodes: list[Part], structure: dict[str, Any]) -> Markup:
    """A DAG names its nodes by their classes, so empty classes of the same names stand in for them."""
    stand_ins = [type(node.kind.replace("\0", " "), (Module,), {})() for node in nodes]
    svg = dag_views.svg(DAG.from_structure(stand_ins, **structure))  # which escapes the names
    # On a narrow screen it shrinks by up to a third, and then scrolls.
    scalable = r'\g<0> viewBox="0 0 \1 \2" style="min-width:calc(\1px * 2 / 3)"'
    return Markup(re.sub(r'width="(\d+)" height="(\d+)"', scalable, svg, count=1))
