"""TFRecord and its messages in plain Python: a writer, and the slow, obvious twin of the compiled parser."""

import struct

import numpy as np

BYTES, FLOAT, INT64 = 1, 2, 3


def _after_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_TABLE = [_after_byte(byte) for byte in range(256)]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _TABLE[(crc ^ byte) & 0xFF]
    return crc ^ 0xFFFFFFFF


def summed(data, checksum=crc32c):
    crc = checksum(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def header(length):
    return summed(struct.pack("<Q", length))


def framed(payload, checksum=crc32c):
    return header(len(payload)) + summed(payload, checksum)


def varint(number):
    number &= (1 << 64) - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def feature(values):
    """None has no kind. An empty list is one of bytes, and an empty array has its own dtype's."""
    if values is None:
        return b""
    if isinstance(values, bytes) or (isinstance(values, list) and all(isinstance(one, bytes) for one in values)):
        return field(BYTES, b"".join(field(1, one) for one in (values if isinstance(values, list) else [values])))
    values = np.ravel(values)
    if values.dtype.kind == "f":
        return field(FLOAT, field(1, values.astype("<f4").tobytes()))
    return field(INT64, field(1, b"".join(map(varint, values.tolist()))))


def entry(key, value):
    return field(1, field(1, key.encode()) + field(2, value))


def example(features, lists=None):
    context = field(1, b"".join(entry(key, feature(values)) for key, values in features.items()))
    if lists is None:
        return context
    steps = {key: b"".join(field(1, feature(step)) for step in values) for key, values in lists.items()}
    return context + field(2, b"".join(entry(key, value) for key, value in steps.items()))


def write(path, records, pack=bytes):
    """Each record is a payload or a dict of features."""
    path.write_bytes(pack(b"".join(framed(one if isinstance(one, bytes) else example(one)) for one in records)))
    return path


class Malformed(Exception):
    pass


def _varint_at(data, at):
    for size in range(1, 11):
        if at + size <= len(data) and data[at + size - 1] < 128:
            return sum((byte & 127) << 7 * n for n, byte in enumerate(data[at : at + size])) % 2**64, at + size
    raise Malformed


def _fields(message, known):
    """The number, wire type and bytes of each field whose number is known."""
    at = 0
    while at < len(message):
        tag, at = _varint_at(message, at)
        number, wire = divmod(tag, 8)
        if not 0 < number < 2**29 or wire not in (0, 1, 2, 5):
            raise Malformed
        if wire == 2:
            size, at = _varint_at(message, at)
        else:
            size = {1: 8, 5: 4}[wire] if wire else _varint_at(message, at)[1] - at
        if at + size > len(message):
            raise Malformed
        if number in known:
            yield number, wire, message[at : at + size]
        at += size


def _messages(message, *known):
    for number, wire, content in _fields(message, known):
        if wire != 2:
            raise Malformed
        yield number, content


def entries(payload):
    """The undecoded value of each section and key."""
    found = {}
    for section, content in _messages(payload, 1, 2):
        for _, pair in _messages(content, 1):
            parts = list(_messages(pair, 1, 2))
            key = [b"", *(part for number, part in parts if number == 1)][-1]
            found[section, key] = b"".join(part for number, part in parts if number == 2)
    return found


def values_of(message):
    """A Feature's kind and values. A float is given as its four bytes, so that NaNs compare."""
    kind, runs = 0, []
    for number, content in _messages(message, BYTES, FLOAT, INT64):
        kind, runs = number, runs if number == kind else []
        for _, wire, run in _fields(content, [1]):
            cut_short = len(run) % 4 if kind == FLOAT else kind == INT64 and run[-1:] >= b"\x80"
            if wire not in (2, {FLOAT: 5, INT64: 0}.get(kind)) or cut_short:
                raise Malformed
            runs.append(run)
    if kind in (0, BYTES):
        return kind, runs
    packed, values, at = b"".join(runs), [], 0
    while at < len(packed):
        value, at = (packed[at : at + 4], at + 4) if kind == FLOAT else _varint_at(packed, at)
        values.append(value if kind == FLOAT else (value + 2**63) % 2**64 - 2**63)
    return kind, values


def steps_of(section, value):
    """The kind and values of each step. A feature is one step, unless it has no kind."""
    if section == 2:
        return [values_of(step) for _, step in _messages(value, 1)]
    return [found for found in [values_of(value)] if found[0]]
