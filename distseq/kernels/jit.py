"""Compiles a function of one record of arguments, caches it on disk, and runs it on torch's own threads."""

import ctypes
import hashlib
import inspect
import struct
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from torch import Tensor

# The CPU that Numba compiles for: its triple, name and features.
TARGET: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
# For the functions that kernels call.
subroutine: Callable[[Any], Any] = partial(
    numba.njit, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS
)


class Kernel:
    """`function(job)` as machine code. Every field of `job` is an int64: a number, or the address of an array.

    The caller answers for each array's size and type. With several threads, each runs the whole function.
    """

    def __init__(self, function: Callable[[Any], None], fields: str) -> None:
        self.function, self.fields = function, fields.split()
        self._code: Any = None  # keeps the machine code alive
        self._pack = struct.Struct(f"{len(self.fields) + 3}q").pack

    def __call__(self, threads: int = 1, **arguments: Tensor | np.ndarray | int | None) -> None:
        numbers = [
            value if isinstance(value, int) else _address(value) for value in map(arguments.__getitem__, self.fields)
        ]
        if threads > 1 and (openmp := _openmp()):
            parallel, team = openmp
            parallel(ctypes.c_void_p(self.address), self._pack(*numbers, *team), threads, 0)
        else:
            self._entry(self._pack(*numbers, 0, 0, 0))

    @cached_property
    def address(self) -> int:
        names = [*self.fields, "thread_number", "thread_count", "barrier"]
        signature = types.void(numba.from_dtype(np.dtype([(name, np.int64) for name in names])))
        # Numba's cache watches only the function's own file, and workers on unlike CPUs may share one folder.
        sources = (Path(inspect.getfile(self.function)), *map(Path(__file__).with_name, ("jit.py", "simd.py")))
        digest = hashlib.sha256(repr(TARGET).encode() + b"".join(source.read_bytes() for source in sources))
        self.function.__qualname__ = f"{self.function.__name__}_{digest.hexdigest()[:12]}"
        try:
            # Numba's own look-up first loads its whole compiler, and SciPy, which takes a third of a second.
            self._code = FunctionCache(self.function)._load_overload(signature, cpu_target.target_context)
            if self._code is not None:
                return int(self._code.library.get_pointer_to_function(self._code.fndesc.llvm_cfunc_wrapper_name))
            self._code = numba.cfunc(signature, cache=True, **_OPTIONS)(self.function)
        except (RuntimeError, OSError):  # no folder can be written
            self._code = numba.cfunc(signature, **_OPTIONS)(self.function)
        return int(self._code.address)

    @cached_property
    def _entry(self) -> Any:
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)


def kernel(fields: str) -> Callable[[Callable[[Any], None]], Kernel]:
    return partial(Kernel, fields=fields)


def _address(array: Tensor | np.ndarray | None) -> int:
    if array is None:
        return 0
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


@cache
def _openmp() -> tuple[Any, tuple[int, ...]] | None:
    """torch's thread pool. A second pool would fight it for the cores, since idle OpenMP threads spin."""
    library = ctypes.CDLL(torch._C.__file__)
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")
    if not all(hasattr(library, name) for name in names):
        return None
    parallel, *team = (getattr(library, name) for name in names)
    return parallel, tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in team)


def _caller(result: Any) -> Any:
    """Calls the C function of no arguments at an address."""

    @intrinsic
    def call(typing: Any, address: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            kind = ir.FunctionType(ir.VoidType() if result is types.void else ir.IntType(32), [])
            value = builder.call(builder.inttoptr(values[0], kind.as_pointer()), [])
            return context.get_dummy_value() if result is types.void else value

        return result(types.int64), build

    return call


_ask, _run = _caller(types.int32), _caller(types.void)


@subroutine
def my_share(job: Any, count: int) -> tuple[int, int]:
    """The part of range(count) that falls to this thread."""
    if not job.barrier:
        return 0, count
    thread, threads = _ask(job.thread_number), _ask(job.thread_count)
    return count * thread // threads, count * (thread + 1) // threads


@subroutine
def wait_for_all(job: Any) -> None:
    if job.barrier:
        _run(job.barrier)


def _private(typing: Any, job: Any) -> Any:
    """A copy on the stack. The compiler can keep its fields in registers, knowing that no store changes them."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        copy = cgutils.alloca_once(builder, context.get_data_type(job))
        cgutils.raw_memcpy(builder, copy, values[0], ir.IntType(64)(job.size), 1)
        return copy

    return job(job), build


private: Any = intrinsic(_private)


def _pointer_to(element: Any) -> Any:
    @intrinsic
    def pointer(typing: Any, address: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), build

    return pointer


# An address as a flat array.
floats, doubles, integers = map(_pointer_to, (types.float32, types.float64, types.int64))
