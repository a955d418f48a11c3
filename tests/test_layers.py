"""Imports point one way, and only one package knows Ray and Spark."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import distseq

ROOT = Path(distseq.__file__).parent
LAYERS = ["ragged", "kernels", "nn", "data", "training", "cluster", "api", "reporting", "tasks", "cli"]
SOURCES = [path for path in sorted(ROOT.rglob("*.py")) if path not in (ROOT / "__main__.py", ROOT / "__init__.py")]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def height(name):
    """The files at the top of the package are below every layer."""
    return LAYERS.index(name) if name in LAYERS else -1


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_one_way(path):
    layer = path.relative_to(ROOT).parts[0]
    for package, *inner in imports(path):
        assert package not in ("ray", "pyspark") or layer == "cluster"
        if package == "distseq" and inner:
            assert height(inner[0]) <= height(layer)
            assert layer != "tasks" or inner[0] in ("tasks", *distseq.__all__)


def test_every_public_name_loads():
    assert all(getattr(distseq, name) is not None for name in distseq.__all__)


def test_help_loads_no_heavy_library():
    script = "import sys, distseq.cli; print(*{'torch', 'ray', 'pyarrow', 'numpy'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"
