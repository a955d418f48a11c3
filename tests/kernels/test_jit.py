import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import distseq
from distseq.kernels.jit import kernel
from distseq.kernels.simd import LANES, exp, load, sigmoid, store, tanh

PACKAGE = Path(distseq.__file__).parent


@kernel("count x exps sigmoids tanhs")
def functions(job):
    for at in range(0, job.count, LANES):
        n = job.count - at
        x = load(job.x, at, n)
        store(job.exps, at, n, exp(x))
        store(job.sigmoids, at, n, sigmoid(x))
        store(job.tanhs, at, n, tanh(x))


def test_vector_functions_are_exact_to_rounding_and_stay_in_bounds():
    x = torch.cat([torch.linspace(-59, 59, 10_000), torch.logspace(-20, 0, 100), torch.tensor([torch.nan])])
    found = torch.full((3, len(x) + LANES), 7.0)
    functions(count=len(x), x=x, exps=found[0], sigmoids=found[1], tanhs=found[2])
    expected = torch.stack([x.double().exp(), x.double().sigmoid(), x.double().tanh()])
    assert_close(found[:, : len(x)].double(), expected, atol=0, rtol=4e-7, equal_nan=True)
    assert (found[:, len(x) :] == 7).all()


def start(script, folder, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-c", script]
    return subprocess.Popen(command, cwd=folder, env=inherited | environment, stdout=subprocess.PIPE, text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="sets the user's cache folder the Linux way")
def test_workers_starting_together_fill_one_cache_outside_a_read_only_install(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "distseq", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "distseq/kernels/__pycache__").touch()  # unlike permissions, a file in the way stops root too
    script = "from distseq.kernels.crf_loops import viterbi; viterbi.address; import sys\n"
    script += "print(int('numba.cpython.mathimpl' not in sys.modules))  # the compiler is loaded only on a miss"
    cache = str(tmp_path / "cache")
    first = [start(script, tmp_path, XDG_CACHE_HOME=cache) for _ in range(2)]
    assert "0\n" in [worker.communicate()[0] for worker in first]
    assert [worker.returncode for worker in first] == [0, 0]
    later = [start(script, tmp_path, XDG_CACHE_HOME=folder) for folder in (cache, os.devnull)]
    assert [worker.communicate()[0] for worker in later] == ["1\n", "0\n"]


def test_layers_work_without_numba():
    script = """if True:
        import sys
        sys.modules["numba"] = None
        import torch
        from distseq import Ragged, nn
        tags = Ragged.from_list([[0, 1, 1] * 10, [1]])
        y, crf = nn.LSTM(3, 2)(tags.with_values(torch.randn(31, 3))), nn.CRF(2)
        (crf(y, tags) + nn.LinearCrossEntropy(2, 10_000)(y, tags)).backward()
        print(crf.decode(y).lengths.tolist())"""
    assert start(script, PACKAGE.parent).communicate()[0] == "[30, 1]\n"
