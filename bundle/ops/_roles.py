"""What a tensor is for, as far as its key and its neighbours tell: where arithmetic would spoil it."""

import math
import re
from collections.abc import Iterable, Mapping

from bundle._core import dtypes
from bundle._core.tensors import TensorInfo
from bundle._state.graph.variables import is_step_count, is_table_half

_SCALE = re.compile(
    r"(?P<owner>.*?)[./_](?:(?:weight_)?(?:scale|scales|scale_inv|zero_point)|q?zeros|SCB|absmax|quant_map|quant_state.*)"
)
_MAY_BE_SCALE = re.compile("scale|zero|SCB|absmax|quant_")
_ANY_CONTAINER = re.compile(r"\.(absmax|quant_state)")
_CODES = re.compile(
    r"(weight|kernel|embeddings?|codes|packed|blocks|value|_data|[./_]w?_?q|[./_]w)$", re.IGNORECASE
)
_SUB_BYTE = ("int4", "uint4", "int2", "uint2")
_BOOKKEEPING = re.compile(
    r"(?i)(?<![a-z])(p?rngs?|random|generators?|seeds?|key|masks?|count(er)?s?|steps?|epochs?|seen"
    r"|(data)?loader|sampler|dataset|iterator)(?![a-z])"
)
_LORA_FACTOR = re.compile(r"(?:^|[./_])lora[._](?:A|B|a|b|up|down|embedding_[AB])(?:$|[./])")


def table_halves(keys: Iterable[str]) -> set[str]:
    """A lookup table's values mean something only beside its own keys."""
    return {key for key in keys if is_table_half(key)}


def is_counter(key: str, info: TensorInfo) -> bool:
    """torch's optimizers count their steps in floating point."""
    return not info.shape and is_step_count(key)


def quantized(infos: Mapping[str, TensorInfo]) -> list[str]:
    """Weights whose numbers are codes, and mean nothing without their scales."""
    kinds, names = (
        [dtypes.BY_NAME[name] for name in {info.dtype_name for info in infos.values()}],
        "\0".join(infos),
    )
    if all(kind.family == "float" and kind.itemsize > 1 for kind in kinds) and not _ANY_CONTAINER.search(
        names
    ):
        return []
    scales = {
        key: match["owner"] for key in infos if _MAY_BE_SCALE.search(key) and (match := _SCALE.fullmatch(key))
    }
    owners = set(scales.values())
    # bitsandbytes may pack its codes into any dtype.
    containers = {owner for key, owner in scales.items() if key.endswith(".absmax") or ".quant_state" in key}
    narrow = {
        n for n, d in dtypes.BY_NAME.items() if n != "bool" and (d.itemsize == 1 or d.family == "integer")
    }
    packed = {
        n
        for n, d in dtypes.BY_NAME.items()
        if (d.carrier and d.itemsize) or d.family == "packed" or n in _SUB_BYTE
    }
    return [
        key
        for key, info in infos.items()
        if info.dtype_name in packed
        or key in containers
        or (
            info.dtype_name in narrow
            and info.shape
            and key not in scales
            and not owners.isdisjoint(_owners_of(key))
        )
    ]


def is_bookkeeping(key: str, info: TensorInfo) -> bool:
    """Whether it is a counter, a generator's state, a mask or a place in the data, which steps differ in."""
    is_generator = (info.dtype_name, info.shape) in (
        ("uint8", (5056,)),
        ("uint32", (2,)),
        ("uint32", (624,)),
        ("uint32", (625,)),
    )
    is_number = info.dtype_name != "string" and math.prod(info.shape) == 1
    return (
        is_generator or is_number or info.dtype_name in ("bool", "variant") or bool(_BOOKKEEPING.search(key))
    )


def _owners_of(key: str) -> tuple[str, ...]:
    """A scale is named after its weight, or after their module."""
    if not _CODES.search(key):
        return (key,)
    return key, re.sub(r"[./_][^./_]*$", "", key), re.sub(r"[./][^./]*$", "", key)


def lora_factors(infos: Mapping[str, TensorInfo]) -> list[str]:
    return [key for key in infos if "lora" in key and _LORA_FACTOR.search(key)]
