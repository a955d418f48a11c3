"""TensorBoard's records as bytes. tensorboardX's own writer cannot drop events, or write through pyarrow."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")


def version_event(wall_time: float, step: int) -> bytes:
    """The first of every file."""
    return _record(wall_time=wall_time, step=step, file_version="brain.Event:2")


def start_event(wall_time: float, step: int) -> bytes:
    """Makes a TensorBoard that is already watching forget what it has read from `step` on."""
    return _record(wall_time=wall_time, step=step, session_log={"status": SessionLog.START})


def scalars_event(wall_time: float, step: int, scalars: Mapping[str, float]) -> bytes:
    values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
    return _record(wall_time=wall_time, step=step, summary={"value": values})


def bytes_up_to(step: int, content: bytes) -> int:
    """The length of the whole events that come before the first one after `step`."""
    start = 0
    while content.startswith(_header(size := int.from_bytes(content[start : start + 8], "little")), start):
        body = start + _HEADER.size
        if body + size + _CHECKSUM.size > len(content) or Event.FromString(content[body : body + size]).step > step:
            break
        start = body + size + _CHECKSUM.size
    return start


def _record(**fields: Any) -> bytes:
    event: bytes = Event(**fields).SerializeToString()
    return _header(len(event)) + event + _CHECKSUM.pack(masked_crc32c(event))


def _header(size: int) -> bytes:
    return _HEADER.pack(size, masked_crc32c(struct.pack("<Q", size)))
