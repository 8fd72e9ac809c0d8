"""torch's sparse tensors, each saved as its indices and its values."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from bundle._frameworks.base import ANY, Live, Misfit

_BY_ROWS, _BY_COLUMNS = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
# The methods that give each layout's parts. Those of COO leave repeated indices as they are.
SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: _BY_ROWS,
    torch.sparse_bsr: _BY_ROWS,
    torch.sparse_csc: _BY_COLUMNS,
    torch.sparse_bsc: _BY_COLUMNS,
}


class SparseTensor(Live):
    def _parts(self) -> dict[str, Any]:
        return {
            name.lstrip("_"): getattr(self.value.detach(), name)() for name in SPARSE_PARTS[self.value.layout]
        }

    def _form(self) -> dict[str, Any]:
        return {"layout": str(self.value.layout).removeprefix("torch."), "size": tuple(self.value.shape)}

    def take(self) -> Any:
        return (
            self._form()
            | self._parts()
            | {"is_coalesced": self.value.is_sparse and self.value.is_coalesced()}
        )

    def template(self, saved: Callable[[], Any]) -> Any:
        stored, form = saved(), self._form()
        if not (isinstance(stored, Mapping) and {"layout", "size", "values"} <= stored.keys()):
            raise Misfit("is a sparse tensor, but what was saved is not")
        present = form["layout"], str(self.value.dtype).removeprefix("torch."), form["size"]
        other = stored["layout"], stored["values"].dtype_name, stored["size"]
        if present != other:
            raise Misfit("is {} {} {}, but {} {} {} was saved".format(*present, *other))
        return ANY

    def put(self, state: Any) -> Any:
        tensor, parts = self.value, [state[name] for name in self._parts()]
        options = {"size": tensor.shape, "device": tensor.device, "check_invariants": True}
        if tensor.is_sparse:
            new = torch.sparse_coo_tensor(*parts, is_coalesced=state["is_coalesced"], **options)
        else:
            new = torch.sparse_compressed_tensor(*parts, layout=tensor.layout, **options)
        with torch.no_grad():
            (tensor if tensor.is_sparse else tensor.resize_as_sparse_(new)).copy_(new)
        return tensor
