"""What a format cannot hold is found here, before anything is written."""

from bundle._core.errors import UnsupportedError
from bundle._core.reporting import bullets, listed, notify
from bundle._core.tensors import Tensors
from bundle._formats.base import Writer
from bundle._state.names import plain_values
from bundle._state.record import OBJECT_GRAPH_KEY
from bundle._state.remap import remap
from bundle._storage import Location


def fitted(tensors: Tensors, target: Location, writer: Writer, allow_loss: bool) -> Tensors:
    """The tensors, less whatever the writer cannot hold."""
    context, keys = tensors.context, tensors.keys()
    drops_graph = not writer.keeps_graph and OBJECT_GRAPH_KEY in tensors
    if drops_graph:
        keys.remove(OBJECT_GRAPH_KEY)
    infos = zip(keys, tensors.infos(keys), strict=True)
    unheld = {
        key: f"a tensor of dtype {i.dtype_name}" for key, i in infos if i.dtype_name not in writer.dtypes
    }
    plain = plain_values(tensors) if writer.refuses else {}
    values = {
        path: what for path, value in plain.items() if writer.refuses and (what := writer.refuses(value))
    }
    carried = set(writer.carries(tensors))
    omitted = {path: what for path, what in tensors.omitted.items() if path not in carried}
    if losses := [f"{path!r} is {what}" for path, what in {**unheld, **values, **omitted}.items()]:
        if not allow_loss:
            heading = (
                f"{target} cannot hold all of {tensors.name}; allow_loss (--allow-loss) leaves these out:"
            )
            raise UnsupportedError(bullets(heading, losses))
        notify(bullets(f"left out of {target}:", losses))
    if drops_graph:
        notify(f"dropped {OBJECT_GRAPH_KEY}, which has a meaning only in a bundle")
    if context.has_code:
        notify(f"the TorchScript code in {tensors.name} is not copied")
    if not writer.keeps_metadata and (fields := sorted(set(context.metadata) - {"format"})):
        notify(f"the safetensors metadata {listed(fields)} is not copied")
    if not (losses or drops_graph):
        return tensors
    dropped = {*unheld, *values, *omitted, *[OBJECT_GRAPH_KEY] * drops_graph}
    return remap(tensors, lambda name: None if name in dropped else name)
