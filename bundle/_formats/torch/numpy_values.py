"""NumPy arrays and scalars inside a pickle, as in a saved random state or a best loss."""

from typing import Any, cast

import numpy as np

from bundle._core import dtypes, region
from bundle._core.dtypes import Array
from bundle._formats.torch.unpickle import Call

_MODULES = ("numpy.core.multiarray", "numpy._core.multiarray")
SCALARS = {f"{module}.scalar" for module in _MODULES}
ARRAYS = {f"{module}._reconstruct" for module in _MODULES}
_CODES = {"b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"}


def as_bytes(node: Any) -> bytes | None:
    """Protocol 2 has no opcode for bytes."""
    match node:
        case bytes():
            return node
        case Call(name="_codecs.encode", arguments=(str(text), "latin1")):
            return text.encode("latin-1")
        case Call(name="builtins.bytes", arguments=()):
            return b""
    return None


def parse(call: Call) -> Array | None:
    """Returns None unless the value is an array or a scalar of numbers."""
    match (1, (), *call.arguments[:1], False, *call.arguments[1:]) if call.name in SCALARS else call.state:
        case (
            _,
            [*shape],
            Call(name="numpy.dtype", arguments=(str(code), *_), state=(_, str(order), *_)),
            fortran,
            raw,
        ):
            data = raw.encode(errors="surrogateescape") if isinstance(raw, str) else as_bytes(raw)
            if (
                data is not None
                and code in _CODES
                and order in ("<", ">", "|")
                and region.is_valid_shape(shape)
            ):
                values, sizes = np.frombuffer(data, order + code), cast("list[int]", shape)
                return dtypes.stored_form(values.reshape(sizes, order="F" if fortran is True else "C"))
    return None
