"""Element types, by name. Each format maps these names to its own codes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from bundle._core.errors import UnsupportedTypeError

Array = np.ndarray[Any, np.dtype[Any]]

# A type that NumPy lacks rides on a plain one, named in the dtype's metadata under this key.
# So an array that is read and written again keeps its type.
_TAG = "tensorbundle"


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    itemsize: int  # 0 for byte strings, whose elements vary in size.
    family: Literal["bool", "integer", "float", "complex", "bytes", "packed"]
    carrier: str | None = None
    from_ml_dtypes: bool = False

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.from_ml_dtypes:
            import ml_dtypes  # Slow to import, and a listing does not need it.

            scalar: type[np.generic] = getattr(ml_dtypes, self.name)
            return np.dtype(scalar)
        if self.carrier:
            return np.dtype(self.carrier, metadata={_TAG: self.name})
        return np.dtype(object if self.name == "string" else self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)


_FLOAT8 = ("e5m2", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2fnuz", "e8m0fnu")
BY_NAME = {
    dtype.name: dtype
    for dtype in (
        DType("bool", 1, "bool"),
        *(DType(f"{u}int{8 * size}", size, "integer") for u in ("", "u") for size in (1, 2, 4, 8)),
        *(DType(f"float{8 * size}", size, "float") for size in (2, 4, 8)),
        *(DType(f"complex{8 * size}", size, "complex") for size in (8, 16)),
        *(DType(f"{u}int{bits}", 1, "integer", from_ml_dtypes=True) for u in ("", "u") for bits in (2, 4)),
        *(DType(f"float8_{layout}", 1, "float", from_ml_dtypes=True) for layout in _FLOAT8),
        DType("float4_e2m1fn", 1, "float", from_ml_dtypes=True),
        DType("bfloat16", 2, "float", from_ml_dtypes=True),
        *(DType(f"q{u}int{8 * n}", n, "integer", f"{u}int{8 * n}") for u in ("", "u") for n in (1, 2)),
        DType("qint32", 4, "integer", "int32"),
        DType("complex32", 4, "packed", "uint32"),
        DType("float4_e2m1fn_x2", 1, "packed", "uint8"),
        *(
            DType(f"void{8 * size}", size, "packed", f"V{size}") for size in (1, 2)
        ),  # An .npz forgets bfloat16.
        DType("string", 0, "bytes"),
        DType("variant", 0, "bytes", "object"),
    )
}
STRING = BY_NAME["string"]
_plain: dict[np.dtype[Any], DType] = {}


SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def named(name: str) -> DType:
    if name not in BY_NAME:
        raise UnsupportedTypeError(f"dtype {name} is not supported")
    return BY_NAME[name]


def from_numpy(dtype: np.dtype[Any]) -> DType:
    # Equality ignores metadata, so the tag is read before the cache.
    if dtype.metadata and _TAG in dtype.metadata:
        return named(dtype.metadata[_TAG])
    if (known := _plain.get(dtype)) is None:
        if dtype.kind in "OSUT":
            return STRING
        name = dtype.name
        if dtype.names and len(dtype.names) == 1 and dtype.names[0].startswith("q"):
            name = dtype.names[0]  # TensorFlow's quantized arrays are records with one field.
        known = named(name)
        if known.itemsize != dtype.itemsize:
            raise UnsupportedTypeError(f"dtype {dtype} is not supported")
        _plain[dtype] = known
    return known


# NumPy's own dtypes are singletons, so `id` finds one at once, and never mistakes a tagged one.
BUILT_IN = {id(np.dtype(char)): from_numpy(np.dtype(char)) for char in "?bBhHiIlLqQefdFD" if np.little_endian}


def as_bytes(array: Array) -> memoryview:
    """The memory of a C-contiguous array. The buffer protocol alone refuses ml_dtypes."""
    return array.reshape(-1).view(np.uint8).data


def is_little_endian(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative == np.little_endian or dtype.itemsize == 1


def swap_bytes(array: Array, dtype: DType) -> None:
    """Reverse each number's bytes in place; a complex number is two numbers."""
    if dtype.name == "complex32":
        array[...] = array << 16 | array >> 16
    (array if dtype.family == "complex" else array.view(f"u{dtype.itemsize}")).byteswap(inplace=True)


def stored_form(array: Array) -> Array:
    """The array as every format stores it: row-major and little-endian. No copy if it already is."""
    if is_little_endian(array.dtype):
        return np.asarray(array, order="C")
    return array.astype(array.dtype.newbyteorder("<"), order="C")


def byte_strings(array: Array) -> list[bytes]:
    """The elements of a string or variant array, in row-major order. Text becomes UTF-8."""
    elements: list[Any] = array.reshape(-1).tolist()
    kinds = set(map(type, elements))
    if kinds <= {bytes}:
        return elements
    for kind in kinds:
        if not issubclass(kind, bytes | str):
            raise UnsupportedTypeError(f"an object array may hold only bytes or str, not {kind.__name__}")
    return [e.encode(errors="surrogateescape") if isinstance(e, str) else bytes(e) for e in elements]
