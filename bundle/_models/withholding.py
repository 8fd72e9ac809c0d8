"""Takes over the writing of tensors from code that calls torch.save or safetensors' save_file."""

import io
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

# The names by which transformers and peft call them. A call by any other name just writes its file.
_SAFETENSORS = (
    ("safetensors.torch", "save_file"),
    ("transformers.modeling_utils", "safe_save_file"),
    ("peft.peft_model", "safe_save_file"),
)
_redirecting = threading.RLock()


class Unwritten(NamedTuple):
    tensors: dict[str, Any]
    metadata: dict[str, str] | None = None  # For a safetensors file.
    pickled: bytes | None = None  # For a torch file, whose `tensors` are then its storages.


@contextmanager
def withheld(folder: str, torch_files: tuple[str, ...] = ()) -> Iterator[dict[str, Unwritten]]:
    """Collects, by path, the safetensors files and these torch files that this thread would write there."""
    found: dict[str, Unwritten] = {}
    thread, top = threading.get_ident(), os.path.join(os.path.abspath(folder), "")

    def is_ours(path: Any) -> bool:
        is_path = isinstance(path, str | os.PathLike) and threading.get_ident() == thread
        return is_path and os.path.abspath(path).startswith(top)

    def for_safetensors(original: Callable[..., None]) -> Callable[..., None]:
        def save_file(tensors: Any, filename: Any, metadata: Any = None) -> None:
            if not is_ours(filename):
                return original(tensors, filename, metadata)
            found[os.path.abspath(filename)] = Unwritten(dict(tensors), dict(metadata or {}))
            return None

        return save_file

    def for_torch(original: Callable[..., None]) -> Callable[..., None]:
        def save(obj: Any, f: Any, *more: Any, **options: Any) -> None:
            if more or options or not (is_ours(f) and os.path.basename(f) in torch_files):
                return original(obj, f, *more, **options)
            (pickler := StoragePickler()).dump(obj)
            found[os.path.abspath(f)] = Unwritten(pickler.storages, pickled=pickler.stream.getvalue())
            return None

        return save

    places = [
        (torch, "save", for_torch),
        *((sys.modules.get(m), n, for_safetensors) for m, n in _SAFETENSORS),
    ]
    with _redirecting, ExitStack() as restoring:
        for module, name, replacement in places:
            if original := getattr(module, name, None):
                restoring.callback(setattr, module, name, original)
                setattr(module, name, replacement(original))
        yield found


class StoragePickler(pickle.Pickler):
    """Pickles as torch.save does, and collects each storage as a tensor of bytes."""

    def __init__(self) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream, protocol=2)
        self.storages: dict[str, Any] = {}
        self._known: dict[int, tuple[Any, ...]] = {}

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.storage.TypedStorage | torch.UntypedStorage):
            return None
        storage = getattr(value, "_untyped_storage", value)
        kind, count = torch.UntypedStorage, storage.nbytes()
        if storage is not value:
            kind, count = getattr(torch, value._pickle_storage_type()), value._size()
        found = "storage", kind, str(len(self._known)), torch.serialization.location_tag(storage), count
        if (known := self._known.setdefault(storage._cdata, found)) is found:
            self.storages[found[2]] = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        elif count and known[1] is not kind:
            raise ValueError(
                "tensors of different dtypes share memory, which torch could not load; clone one"
            )
        return (*found[:2], known[2], *found[3:])
