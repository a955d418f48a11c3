"""Whether there is a Ray cluster to use, found out without importing Ray."""

import os
import socket
import sys
from pathlib import Path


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
