"""A few of the kills of benchmarks/faults.py."""

import runpy
from pathlib import Path

import pytest

faults = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/faults.py"))


def test_kills_of_a_lone_process(tmp_path):
    assert faults["differences"](["driver", "save"], 0, tmp_path, seed=1) == []


@pytest.mark.ray
def test_a_kill_of_rank_0_while_it_saves(tmp_path):
    assert faults["differences"](["save"], 2, tmp_path, seed=1) == []
