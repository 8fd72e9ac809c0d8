"""Finds tensors that are one and the same, so that they are copied and stored once."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from bundle._core.tensors import TensorInfo, Tensors

K = TypeVar("K")

MIN_TIED_SIZE = 4 << 10  # Tying smaller tensors would save little, and cost the record its oldest version.


def find_ties(
    infos: Mapping[K, TensorInfo],
    identities: Callable[[list[K]], Sequence[Hashable]],
    min_size: int = MIN_TIED_SIZE,
) -> dict[K, K]:
    """Maps each tensor that is the same as an earlier one to that one."""
    sized = [key for key, info in infos.items() if info.nbytes >= min_size]
    firsts: dict[Hashable, K] = {}
    pairs = zip(sized, identities(sized), strict=True)
    return {k: first for k, same in pairs if same is not None and (first := firsts.setdefault(same, k)) != k}


def ties_among(tensors: Tensors, min_size: int = MIN_TIED_SIZE) -> dict[str, str]:
    keys = tensors.keys()
    return find_ties(dict(zip(keys, tensors.infos(keys), strict=True)), tensors.identities, min_size)
