"""CRC-32C for bundles and CRC-32 for zip files, with the joining that lets threads share a tensor."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c
from zlib_ng.zlib_ng import crc32  # Several times as fast as the zlib that Python is built with.

from bundle._core.dtypes import Array

__all__ = ["CRC32", "CRC32C", "Crc", "crc32c", "mask", "unmask"]

_MASK_DELTA = 0xA282EAD8
_X_TO_THE_0 = 1 << 31  # Polynomials are bit-reflected, as the CRCs are.


def mask(crc: Any) -> Any:
    """The form in which TensorFlow stores a CRC-32C. It also takes an array of them."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def unmask(stored: Any) -> Any:
    rotated = (stored - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def _multiply(left: int, right: int, polynomial: int) -> int:
    product = 0
    while left:
        if left & _X_TO_THE_0:
            product ^= right
        left = (left << 1) & 0xFFFFFFFF
        right = (right >> 1) ^ (polynomial if right & 1 else 0)
    return product


@lru_cache(maxsize=1024)
def _x_to_the(exponent: int, polynomial: int) -> int:
    if exponent < 32:
        return _X_TO_THE_0 >> exponent
    half = exponent // 2
    return _multiply(_x_to_the(half, polynomial), _x_to_the(exponent - half, polynomial), polynomial)


@lru_cache(maxsize=64)
def _shift_tables(size: int, polynomial: int) -> list[list[int]]:
    """For each byte of a CRC, what each of its values becomes after `size` more bytes."""
    factor, tables = _x_to_the(8 * size, polynomial), []
    for byte in range(4):
        table = [0]
        for bit in range(8):
            term = _multiply(1 << 8 * byte + bit, factor, polynomial)
            table += [value ^ term for value in table]
        tables.append(table)
    return tables


class Crc(NamedTuple):
    update: Callable[..., int]  # Takes bytes, and optionally the CRC of those before them.
    polynomial: int

    def of_runs(self, data: Array, starts: Array, sizes: Array) -> Array:
        runs = map(data.data.__getitem__, map(slice, starts.tolist(), (starts + sizes).tolist()))
        return np.fromiter(map(self.update, runs), np.int64, len(starts))

    def join(self, runs: Iterable[tuple[int, int]]) -> int:
        """The CRC of consecutive runs of bytes, from each run's (CRC, size)."""
        total = 0
        for crc, size in runs:
            if total and size.bit_count() == 1:  # Most runs have one of a few such sizes.
                a, b, c, d = _shift_tables(size, self.polynomial)
                total = a[total & 255] ^ b[total >> 8 & 255] ^ c[total >> 16 & 255] ^ d[total >> 24]
            elif total:
                total = _multiply(total, _x_to_the(8 * size, self.polynomial), self.polynomial)
            total ^= crc
        return total


CRC32C = Crc(crc32c, 0x82F63B78)
CRC32 = Crc(crc32, 0xEDB88320)
