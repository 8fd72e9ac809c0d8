"""What a tensor is for, as far as its key and its neighbours tell: where arithmetic would spoil it."""

import re
from collections.abc import Iterable, Mapping

from bundle._core import dtypes
from bundle._core.tensors import TensorInfo
from bundle._state.record import ATTRIBUTES

_COUNTER = re.compile(r"(?:.*[/.])?(?:step|global_step|_?iterations|iter)(?:/\.ATTRIBUTES/\w+)?")
_TABLE_HALF = re.compile(rf".*(?:{re.escape(ATTRIBUTES)}table/?|[Tt]able\w*)-(?:keys|values)")
_SCALE = re.compile(
    r"(?P<owner>.*?)[./_](?:(?:weight_)?(?:scale|scales|scale_inv|zero_point)|q?zeros|SCB|absmax|quant_map|quant_state.*)"
)
_LORA_FACTOR = re.compile(r"(?:^|[./_])lora[._](?:A|B|a|b|up|down|embedding_[AB])(?:$|[./])")


def table_halves(keys: Iterable[str]) -> set[str]:
    """A lookup table's values mean something only beside its own keys."""
    return {key for key in keys if "-" in key and _TABLE_HALF.fullmatch(key)}


def is_counter(key: str, info: TensorInfo) -> bool:
    """torch's optimizers count their steps in floating point."""
    return not info.shape and _COUNTER.fullmatch(key) is not None


def quantized(infos: Mapping[str, TensorInfo]) -> list[str]:
    """Weights whose numbers are codes, and mean nothing without their scales."""
    narrow = {
        key: dtype
        for key, info in infos.items()
        if (dtype := dtypes.BY_NAME[info.dtype_name]).itemsize == 1 or dtype.family in ("integer", "packed")
    }
    if not narrow:
        return []
    owners = {match["owner"] for match in map(_SCALE.fullmatch, infos) if match}
    return [
        key
        for key, dtype in narrow.items()
        if dtype.carrier
        or dtype.name in ("int4", "uint4", "int2", "uint2")
        or (infos[key].shape and not _SCALE.fullmatch(key) and not owners.isdisjoint(_owners_of(key)))
    ]


def _owners_of(key: str) -> tuple[str, ...]:
    """A scale is named after its weight, or after their module."""
    return key, re.sub(r"[./_][^./_]*$", "", key), re.sub(r"[./][^./]*$", "", key)


def lora_factors(infos: Mapping[str, TensorInfo]) -> list[str]:
    return [key for key in infos if "lora" in key and _LORA_FACTOR.search(key)]
