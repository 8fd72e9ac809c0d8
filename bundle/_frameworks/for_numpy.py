from typing import Any

import numpy as np

from bundle._core import dtypes
from bundle._core.dtypes import Array, DType
from bundle._core.errors import UnsupportedTypeError
from bundle._core.region import Shape, whole
from bundle._frameworks.base import Adapter, ReadBox


class _NumPy(Adapter):
    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    def kind(self, tensor: Any) -> str:
        if isinstance(tensor, np.generic):
            return "numpy:scalar"
        return "numpy:text" if tensor.dtype.kind in "UT" else "numpy"

    def describe(self, tensor: Any) -> tuple[DType, Shape]:
        if type(tensor) is not np.ndarray and isinstance(tensor, np.ma.MaskedArray):
            raise UnsupportedTypeError("a masked array would lose its mask")
        return dtypes.from_numpy(tensor.dtype), tensor.shape

    def to_numpy(self, tensor: Any) -> Array:
        array = np.asarray(tensor)
        if array.dtype.names:
            return array[array.dtype.names[0]].view(dtypes.from_numpy(array.dtype).numpy)
        return array

    def from_numpy(self, array: Array, detail: str) -> Any:
        if detail == "text" and array.dtype == object:
            text = [element.decode(errors="surrogateescape") for element in array.flat]
            return np.array(text, str).reshape(array.shape)
        if detail == "python" and array.ndim == 0:
            return array.item()
        return array[()] if detail == "scalar" else array

    def is_fillable(self, template: Any) -> bool:
        return isinstance(template, np.generic) or bool(template.flags.writeable)

    def fill(self, template: Any, read: ReadBox) -> Any:
        box = whole(template.shape)
        # A fixed-width string array could cut the stored strings short, so it is replaced.
        if isinstance(template, np.generic) or template.dtype.kind in "SUT":
            return self.from_numpy(read(box, None), self.kind(template).partition(":")[2])
        if template.dtype.isnative:
            read(box, self.to_numpy(template))
        else:
            template[...] = read(box, None)
        return template


ADAPTER = _NumPy()
