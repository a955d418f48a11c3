"""Whether there is a Ray cluster to use, and what it does to paths, found out without importing Ray."""

import os
import socket
import sys
from pathlib import Path

from distseq.errors import InputError
from distseq.storage import Location


def is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def cluster_address() -> str | None:
    """RAY_ADDRESS, which `ray job submit` sets; else a cluster that `ray start` left running on this machine."""
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    try:
        root = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
        address = Path(root, "ray", "ray_current_cluster").read_text().strip()
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=1).close()  # the file outlives its cluster
    except (OSError, ValueError):
        return None
    return address


def has_cluster() -> bool:
    return is_connected() or cluster_address() is not None


def check_outlives_job(place: Location, flag: str) -> None:
    """A job starts in its node's own copy of --working-dir, so that is where a relative path lands."""
    if place.is_local and "/runtime_resources/working_dir_files/" in Path(place.path).resolve().as_posix():
        raise InputError(
            f"{place} is inside the job's temporary working directory, which Ray deletes when the job ends. Give "
            f"{flag} an absolute path that is mounted on every node, or an s3:// or gs:// URI"
        )
