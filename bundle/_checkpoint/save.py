"""Plans a save from metadata, and then carries it out."""

from contextlib import suppress
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from bundle import _formats as formats
from bundle._checkpoint import identify as locate
from bundle._checkpoint import model_folder as model_folders
from bundle._checkpoint.fitting import fitted
from bundle._core.errors import BundleError
from bundle._core.reporting import notify
from bundle._core.source import Source, inside
from bundle._core.tensors import Tensors
from bundle._formats.base import Format, SaveOptions, SavePlan, Writer
from bundle._state.capture import Captured
from bundle._state.memory import MemoryTensors, local_parts
from bundle._storage import Location, Options, PathLike, resolve

if TYPE_CHECKING:
    from concurrent.futures import Executor

_OTHER_FORMATS = (".bin", ".gguf", ".h5", ".keras", ".npy", ".npz", ".onnx", ".pkl", ".tar")


def save(
    path: PathLike,
    state: Any,
    *,
    format: str | None = None,
    durable: bool = True,
    max_shard_size: int | None = None,
    split_any_dtype: bool = False,
    allow_loss: bool = False,
    object_graph: bool = False,
    block_checksums: bool | None = None,
    executor: "Executor | None" = None,
    storage_options: Options = None,
) -> None:
    """Save a mapping of arrays, nested state or a source, replacing any old checkpoint atomically.

    Without `format`, a path ending in .pt, .pth or .safetensors picks that format, an existing file
    keeps its own, a path ending in "/" is a model folder, and any other is a bundle's prefix.
    """
    location, tensors = resolve(path, storage_options), of_state(state, object_graph)
    target = destination(location, tensors, format)
    if object_graph and not target.writer.keeps_graph:
        raise ValueError(f"only a bundle can hold an object graph, and {target.location} is not one")
    options = SaveOptions(durable, max_shard_size, split_any_dtype, allow_loss, block_checksums, executor)
    plan_save(target, tensors, options).write(target.location)


def of_state(state: Any, object_graph: bool = False) -> Tensors:
    captured = None
    tensors: Tensors | None = inside(state) if isinstance(state, Source) else MemoryTensors.flat(state)
    if tensors is None:
        captured = Captured(state, numbers_as_tensors=object_graph)
        tensors = MemoryTensors.nested(captured, local_parts(captured.tensors))
    if not object_graph:
        return tensors
    from bundle._state.graph.graphing import with_object_graph

    return with_object_graph(tensors, captured.links if captured else {})


class Destination(NamedTuple):
    location: Location
    format: Format
    folder: model_folders.ModelFolder | None = None

    @property
    def writer(self) -> Writer:
        assert self.format.writer is not None
        return self.format.writer()

    def occupant(self) -> Location | None:
        """What a write would replace."""
        if any(file.exists() for file in self.writer.files(self.location)):
            return self.location
        return self.folder.occupant() if self.folder else None


def _by_suffix(path: Location) -> Format | None:
    name = path.name.lower()
    return (
        next((form for form in formats.formats() if name.endswith(form.suffixes)), None)
        if "." in name
        else None
    )


def _is_lightnings_name(path: Location, tensors: Tensors | None) -> bool:
    """Whether both it and the input end in .ckpt, and the input is a file, not a bundle's prefix."""
    home = tensors.context.home if tensors and path.name.endswith(".ckpt") else None
    return bool(home and home.name.endswith(".ckpt") and not locate.has_index(home) and home.exists())


def destination(
    path: Location, tensors: Tensors | None, name: str | None, finds_models: bool = False
) -> Destination:
    """With `finds_models`, a model's folder is taken for one even if the path does not end in a slash."""
    given = formats.named(name) if name else None
    if not path.name or (finds_models and model_folders.is_model(path)):
        folder = model_folders.ModelFolder(path, tensors.context if tensors else None, name)
        return Destination(folder.weights, formats.named(folder.format), folder)
    path, old = locate.destination(path), None
    if path.exists():
        with suppress(BundleError):
            old = formats.format_of(path)
    form = given or _by_suffix(path) or (old if old and old.writer else None)
    if form is None and (path.name.endswith(_OTHER_FORMATS) or _is_lightnings_name(path, tensors)):
        notify(f"{path} will be a bundle's prefix; format= (--format) picks another format")
    form = form or formats.named("bundle")
    if form.writer and path + ".index" in form.writer().files(path):
        if old and old.writer:
            raise BundleError(
                f"a bundle would hide the {old.name} file {path}; remove that, or choose another name"
            )
        if path.name.strip(".") and path.storage.is_folder(path.path):
            notify(
                f"{path} is a folder, so the bundle is written beside it; end the path with a slash for a "
                f"model folder"
            )
    elif not _by_suffix(path) and (path + ".index").exists():  # With a suffix, opening it says so.
        raise BundleError(f"a file at {path} would be hidden behind the bundle of that name; choose another")
    return Destination(path, form)


def plan_save(target: Destination, tensors: Tensors, options: SaveOptions) -> SavePlan:
    size = options.max_shard_size
    if size is not None and not (isinstance(size, Integral) and size > 0):
        raise ValueError(f"max_shard_size must be a positive number of bytes, not {size!r}")
    options = options._replace(max_shard_size=size and int(size))
    tensors = fitted(tensors, target.location, target.writer, options.allow_loss)
    tensors.check(tensors.keys())
    plan = target.writer.plan(tensors, target.location, options)
    return target.folder.around(plan, options.durable) if target.folder else plan
