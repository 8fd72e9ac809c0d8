"""Unsigned integers in base 128, low group first."""

_ONE_BYTE = [bytes([value]) for value in range(128)]


def encode(value: int) -> bytes:
    if value < 128:
        return _ONE_BYTE[value]
    groups = bytearray()
    while value > 127:
        groups.append(value & 127 | 128)
        value >>= 7
    groups.append(value)
    return bytes(groups)


def decode(data: bytes, position: int) -> tuple[int, int]:
    """The value at `position`, and the position after it."""
    value = shift = 0
    for byte in data[position : position + 10]:
        value |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            return value, position + shift // 7
    raise ValueError("a varint is cut short or too long")
