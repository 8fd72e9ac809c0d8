"""Finds the tensors of a step that are not finite."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from xxhash import xxh3_128

from bundle._core import dtypes
from bundle._core.finite import level_of
from bundle._core.tensors import Tensors
from bundle._transfer.appender import in_batches

_CHUNK_LENGTH = 1 << 22


def levels_in(tensors: Tensors) -> dict[str, int]:
    """The level of each tensor that is not finite."""
    keys, by_dtype = tensors.keys(), defaultdict[str, list[str]](list)
    for key, info in zip(keys, tensors.infos(keys), strict=True):
        by_dtype[info.dtype_name].append(key)
    levels: dict[str, int] = {}
    for name, keys_of_dtype in by_dtype.items():
        if dtypes.BY_NAME[name].family in ("float", "complex"):
            for batch in in_batches(tensors, keys_of_dtype):
                if batch.is_packable and not level_of(tensors.end_to_end(batch.keys)):
                    continue
                for key, values in zip(batch.keys, batch.values(), strict=True):
                    # Every chunk is drawn, so that damage raises and is not taken for a NaN.
                    levels[key] = max(map(level_of, values if isinstance(values, Iterator) else [values]))
    return {key: levels[key] for key in keys if levels.get(key)}


def mask_digest(tensors: Tensors, key: str) -> bytes | None:
    """A hash of a tensor whose only infinities are negative, like those of an attention mask."""
    digest = xxh3_128()
    for chunk in tensors.stream(key, _CHUNK_LENGTH):
        if (chunk == np.inf).any():
            return None
        digest.update(chunk.tobytes())
    return digest.digest()
