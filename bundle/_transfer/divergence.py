"""Finds the tensors of a step that are not finite."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from xxhash import xxh3_128

from bundle._core import dtypes
from bundle._core.finite import Finiteness, finiteness_of, is_finite
from bundle._core.tensors import Tensors
from bundle._transfer.appender import in_batches

_CHUNK_LENGTH = 1 << 22


def nonfinite_in(tensors: Tensors) -> dict[str, Finiteness]:
    """The tensors that are not finite, each with the worst value that it holds."""
    keys, by_dtype = tensors.keys(), defaultdict[str, list[str]](list)
    for key, info in zip(keys, tensors.infos(keys), strict=True):
        by_dtype[info.dtype_name].append(key)
    nonfinite: dict[str, Finiteness] = {}
    for name, keys_of_dtype in by_dtype.items():
        if dtypes.BY_NAME[name].family in ("float", "complex"):
            for batch in in_batches(tensors, keys_of_dtype):
                if batch.is_packable and is_finite(tensors.end_to_end(batch.keys)):
                    continue
                for key, values in zip(batch.keys, batch.values(), strict=True):
                    # Every chunk is drawn, so that damage raises and is not taken for a NaN.
                    nonfinite[key] = max(
                        map(finiteness_of, values if isinstance(values, Iterator) else [values])
                    )
    return {key: nonfinite[key] for key in keys if nonfinite.get(key)}


def mask_digest(tensors: Tensors, key: str) -> bytes | None:
    """A hash of a tensor whose only infinities are negative, like those of an attention mask."""
    digest = xxh3_128()
    for chunk in tensors.stream(key, _CHUNK_LENGTH):
        if (chunk == np.inf).any():
            return None
        digest.update(chunk.tobytes())
    return digest.digest()
