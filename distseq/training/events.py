"""TensorBoard's file format, as far as scalars need it. tensorboardX would add half a second to every start."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from functools import lru_cache, reduce

_LARGEST_FLOAT32 = 3.4028234e38
_CRC32C = [reduce(lambda crc, _: crc >> 1 ^ 0x82F63B78 * (crc & 1), range(8), byte) for byte in range(256)]
_HEADER_BYTES, _CHECKSUM_BYTES, _STEP_OFFSET = 12, 4, 10


def version_event(wall_time: float, step: int) -> bytes:
    """The first of every file."""
    return _event(wall_time, step, _field(3, b"brain.Event:2"))


def start_event(wall_time: float, step: int) -> bytes:
    """Makes a TensorBoard that is already watching forget what it has read from `step` on."""
    return _event(wall_time, step, _field(7, b"\x08\x01"))


def scalars_event(wall_time: float, step: int, scalars: Mapping[str, float]) -> bytes:
    values = (
        _value_start(tag) + struct.pack("<f", value * math.inf if abs(value) > _LARGEST_FLOAT32 else value)
        for tag, value in scalars.items()
    )
    return _event(wall_time, step, _field(5, b"".join(values)))


def bytes_up_to(step: int, content: bytes) -> int:
    """The length of the whole events, written by this module, that come before the first one after `step`."""
    start = 0
    while content[start : start + _HEADER_BYTES] == _header(
        size := int.from_bytes(content[start : start + 8], "little")
    ):
        end = start + _HEADER_BYTES + size + _CHECKSUM_BYTES
        if end > len(content) or _read_varint(content, start + _HEADER_BYTES + _STEP_OFFSET) > step:
            break
        start = end
    return start


def _event(wall_time: float, step: int, what: bytes) -> bytes:
    """An `Event` protocol buffer inside a TFRecord."""
    event = struct.pack("<BdB", 0x09, wall_time, 0x10) + _varint(step) + what
    return _header(len(event)) + event + _checksum(event)


@lru_cache(256)
def _header(size: int) -> bytes:
    length = struct.pack("<Q", size)
    return length + _checksum(length)


@lru_cache(256)
def _value_start(tag: str) -> bytes:
    """A `Summary.Value` without the four bytes of its number."""
    return _field(1, _field(1, tag.encode(errors="replace")) + b"\x15" + bytes(4))[:-4]


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _read_varint(content: bytes, start: int) -> int:
    number = 0
    for place, byte in enumerate(content[start : start + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return number


def _checksum(content: bytes) -> bytes:
    crc, table = 0xFFFFFFFF, _CRC32C
    for byte in content:
        crc = table[crc & 0xFF ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF)
