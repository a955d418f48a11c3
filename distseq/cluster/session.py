"""Connects to a Ray cluster, or starts a private one that stays on this machine."""

from __future__ import annotations

import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._raylet import AuthenticationTokenLoader

from distseq.cluster.discovery import cluster_address
from distseq.errors import InputError, TrainingError

# Set on an embedded Ray's processes, and on its driver, so that work started inside it stays on loopback too.
EMBEDDED = "DISTSEQ_EMBEDDED_RAY"
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_EMBEDDED_ENVIRONMENT = {
    EMBEDDED: "1",
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on 127.0.0.1 on Linux too
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # it would ask the cloud's metadata service
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",  # for the dashboard, which is off
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_prestart_worker_first_driver": "0",  # idle workers would lack the job's environment, and go unused
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",  # by default any other program on the machine would starve the workers
}


def is_embedded() -> bool:
    return EMBEDDED in os.environ


@contextmanager
def connected(*, embedded_cpus: int) -> Iterator[None]:
    """Uses the connection that the caller has, else the cluster if there is one, else an embedded Ray."""
    with ExitStack() as cleanup:
        if not ray.is_initialized():
            cleanup.enter_context(_keeping_sigterm_handler())
            if address := cluster_address():
                _join(address, cleanup)
            else:
                _embed(embedded_cpus, cleanup)
        yield


def _join(address: str, cleanup: ExitStack) -> None:
    if "://" in address:
        raise InputError(f"RAY_ADDRESS is {address}; run on a node of the cluster, or through `ray job submit`")
    if not sys.stderr.isatty():  # Ray colours its news of lost nodes, even in a log file
        cleanup.enter_context(environment({"RAY_COLOR_PREFIX": "0"}))
    cleanup.callback(ray.shutdown)
    try:
        ray.init(address, **_QUIET)
    except ConnectionError as error:
        raise InputError(f"cannot reach the Ray cluster at {address}: {error}") from None


def _embed(cpus: int, cleanup: ExitStack) -> None:
    # A token of its own, so that nothing is written to the home folder. Ray remembers the one that it last read.
    forget_token = AuthenticationTokenLoader.instance().reset_cache
    cleanup.callback(forget_token)
    cleanup.enter_context(environment(_EMBEDDED_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}))
    forget_token()
    cleanup.callback(
        setattr, ray._private.ray_constants, "ENABLE_RAY_CLUSTER", ray._private.ray_constants.ENABLE_RAY_CLUSTER
    )
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read the variable when it was imported
    # A Ray head asks the cloud metadata addresses where it runs unless its home has this file.
    real_home, home = Path.home(), Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="distseq-")))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    for_workers = {
        "HOME": str(real_home),
        "PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in sys.path),
    }
    for_job = {"env_vars": for_workers, "worker_process_setup_hook": "distseq.startup.defer_full_collections"}
    others = set(psutil.Process().children())
    cleanup.callback(ray.shutdown)
    with environment({"HOME": str(home)}), warnings.catch_warnings(action="ignore", category=FutureWarning):
        try:
            ray.init("local", num_cpus=cpus, include_dashboard=False, runtime_env=for_job, **_QUIET)
        except Exception as error:  # Ray raises a bare Exception when it times out on a busy machine
            raise TrainingError(f"Ray could not start: {error} --workers 0 runs without it") from error
    cleanup.callback(_stop_embedded, set(psutil.Process().children()) - others)


def _stop_embedded(services: set[psutil.Process]) -> None:
    """Ray's own shutdown returns while its workers and agents are still running."""
    descendants = []
    for service in services:
        with suppress(psutil.NoSuchProcess):
            descendants += service.children(recursive=True)
    ray.shutdown()
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """ray.init installs one of its own, and ray.shutdown leaves it there."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
