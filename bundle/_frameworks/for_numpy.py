from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from bundle._core import dtypes
from bundle._core.dtypes import Array, DType
from bundle._core.errors import UnsupportedTypeError
from bundle._core.region import Shape
from bundle._frameworks.base import Adapter, Footprint, Live, Misfit, Named


class _Generator(Live):
    def take(self) -> Any:
        if isinstance(self.value, np.random.Generator):
            return self.value.bit_generator.state
        return self.value.get_state(legacy=False)

    def template(self, saved: Callable[[], Any]) -> Any:
        state, stored = self.take(), saved()
        if not isinstance(stored, dict) or stored.get("bit_generator") != state["bit_generator"]:
            raise Misfit(f"is a {state['bit_generator']} generator, but something else was saved")
        return state

    def put(self, state: Any) -> Any:
        if isinstance(self.value, np.random.Generator):
            self.value.bit_generator.state = state
        else:
            self.value.set_state(state)
        return self.value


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
        return dtypes.BUILT_IN.get(id(tensor.dtype)) or dtypes.from_numpy(tensor.dtype), tensor.shape

    def describe_all(self, tensors: Sequence[Any]) -> tuple[str, list[DType], list[Shape]] | None:
        if {*map(type, tensors)} != {np.ndarray}:
            return None
        kinds: list[Any] = list(map(dtypes.BUILT_IN.get, map(id, map(attrgetter("dtype"), tensors))))
        return ("numpy", kinds, list(map(attrgetter("shape"), tensors))) if all(kinds) else None

    def can_fill_all(self, templates: Sequence[Any]) -> bool:
        flags = set(map(attrgetter("flags.writeable", "flags.owndata", "flags.forc"), templates))
        return flags == {(True, True, True)} and len({*map(id, templates)}) == len(templates)

    def filled_with_copies(self, templates: Sequence[Any], arrays: Sequence[Array]) -> Sequence[Any]:
        for template, array in zip(templates, arrays, strict=True):
            template[...] = array
        return templates

    def to_numpy(self, tensor: Any) -> Array:
        array = np.asarray(tensor)
        if array.dtype.names:
            return array[array.dtype.names[0]].view(dtypes.from_numpy(array.dtype).numpy)
        return array

    def revive(self, named: Named) -> Any:
        dtype = dtypes.BY_NAME.get(named.kind.removeprefix("numpy."))
        with suppress(TypeError, ValueError, OverflowError):
            return dtype.numpy.type(named.value) if dtype and dtype.itemsize else named.value
        return named.value

    def from_numpy(self, array: Array, detail: str) -> Any:
        if detail == "text" and array.dtype == object:
            text = [element.decode(errors="surrogateescape") for element in array.flat]
            return np.array(text, str).reshape(array.shape)
        if detail == "python" and array.ndim == 0:
            return array.item()
        if detail == "bytes":
            return array.tobytes()
        return array[()] if detail == "scalar" else array

    def is_fillable(self, template: Any) -> bool:
        return bool(template.flags.writeable) or isinstance(template, np.generic)

    def changes_in_place(self, template: Any) -> bool:
        """A fixed-width string array could cut the stored strings short, so it is replaced."""
        return isinstance(template, np.ndarray) and template.dtype.kind not in "SUT"

    def destinations(self, template: Any) -> Sequence[Array | None]:
        if type(template) is np.ndarray and id(template.dtype) in dtypes.BUILT_IN:
            return (template,)
        return (
            self.to_numpy(template) if self.changes_in_place(template) and template.dtype.isnative else None,
        )

    def filled(self, template: Any, arrays: Sequence[Array], kind: str, are_in_place: bool) -> Any:
        if type(template) is np.ndarray and id(template.dtype) in dtypes.BUILT_IN:
            if not are_in_place:
                template[...] = arrays[0]
        elif not self.changes_in_place(template):
            return self.from_numpy(arrays[0], self.kind(template).partition(":")[2])
        elif not (are_in_place and template.dtype.isnative):
            self.to_numpy(template)[...] = arrays[0]
        return template

    def is_always_local(self, cls: type) -> bool:
        return True

    def blank_like(self, tensor: Any) -> Any:
        return np.empty_like(tensor) if isinstance(tensor, np.ndarray) else tensor

    def footprint(self, tensor: Any) -> Footprint | None:
        if not isinstance(tensor, np.ndarray) or not tensor.dtype.isnative:
            return None
        strides, owner = None if tensor.flags.c_contiguous else tensor.strides, tensor
        if tensor.base is None:
            return id(tensor), 0, strides
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if owner.base is not None:
            return "cpu", tensor.ctypes.data, strides
        return id(owner), tensor.ctypes.data - owner.ctypes.data, strides

    def live(self, value: object) -> Live | None:
        is_generator = type(value).__module__.startswith("numpy.random") and isinstance(
            value, np.random.Generator | np.random.RandomState
        )
        return _Generator(value) if is_generator else None


ADAPTER = _NumPy()
