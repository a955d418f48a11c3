"""Keeps two processes off one run. The lock of a dead process is never in the way."""

from __future__ import annotations

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

from filelock import FileLock, Timeout

from distseq.errors import InputError
from distseq.storage import Location

HEARTBEAT_SECONDS = 3.0
LEASE_SECONDS = 20.0


@contextmanager
def locked(file: Location, *, wait_seconds: float = 0) -> Iterator[None]:
    file.parent.make_folder()
    try:
        with FileLock(file.path, timeout=wait_seconds) if file.is_local else _leased(file, wait_seconds):
            yield
    except Timeout as timeout:
        if timeout.lock_file != file.path:
            raise
        raise InputError(f"{file.parent} is in use by another process") from None


@contextmanager
def _leased(file: Location, wait_seconds: float) -> Iterator[None]:
    """Object stores have no locks, so the holder rewrites the file as a sign of life."""
    _await_release(file, wait_seconds)
    holder, beats = {"host": socket.gethostname(), "pid": os.getpid(), "token": uuid.uuid4().hex}, count()
    released = threading.Event()

    def beat() -> None:
        file.write(json.dumps(holder | {"beat": next(beats)}).encode())

    def keep_beating() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                beat()

    beat()
    time.sleep(0.5)  # of two that found it free together, the later writer wins
    if json.loads(file.read())["token"] != holder["token"]:
        raise Timeout(file.path)
    heart = threading.Thread(target=keep_beating, daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        file.delete()


def _await_release(file: Location, wait_seconds: float) -> None:
    started = changed = time.monotonic()
    seen = None
    with suppress(FileNotFoundError):
        while time.monotonic() - changed < LEASE_SECONDS and not _has_died(holder := json.loads(file.read())):
            if seen not in (None, holder):
                changed = time.monotonic()
                if changed - started > wait_seconds:
                    raise Timeout(file.path)
            seen = holder
            time.sleep(0.5)


def _has_died(holder: dict[str, object]) -> bool:
    if holder["host"] != socket.gethostname():
        return False
    try:
        os.kill(int(str(holder["pid"])), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
