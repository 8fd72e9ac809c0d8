"""Decides what a write to a path makes. It is allowed only if that path will then read back the result."""

from typing import NamedTuple

from bundle import _formats as formats
from bundle._checkpoint.identify import Folder, Found, candidates
from bundle._checkpoint.load import as_tensors
from bundle._checkpoint.run.names import OWN_SERIES, series_and_step
from bundle._core.errors import BundleError
from bundle._core.tensors import Context
from bundle._formats.base import Format, Writer
from bundle._formats.bundle import FORMAT as BUNDLE
from bundle._formats.bundle.index import bundles_among
from bundle._formats.weight_maps import INDEX
from bundle._models import companions, model_folder
from bundle._models.model_folder import ModelFolder
from bundle._storage import Location


def _steps_among(names: list[str]) -> list[str]:
    return [name for name in bundles_among(names) if series_and_step(name)[0] == OWN_SERIES]


READERS = model_folder.Readers(as_tensors, _steps_among)


class Destination(NamedTuple):
    location: Location
    format: Format
    replaces: Location | None = None
    folder: ModelFolder | None = None

    @property
    def writer(self) -> Writer:
        return self.format.writing()


def destination(path: Location, context: Context | None, format_name: str | None) -> Destination:
    given = formats.named(format_name) if format_name else None
    found = candidates(path)
    # The bare name must not come to mean two things. On a store, its reader would not even notice.
    if not path.name and (path.storage.is_store or not model_folder.is_model(path)):
        found += [other for other in candidates(path.folder) if isinstance(other, Found)]
    if len(found) > 1:
        raise BundleError(f"{path} could be {' or '.join(map(str, found))}; rename one, or write elsewhere")
    old = found[0] if found else None
    folder = None
    if isinstance(old, Folder) and (not path.name or model_folder.is_model(path)):
        folder = ModelFolder(path, context, format_name, READERS)
    elif context and (saved_model := companions.saved_model_of(path)):
        folder = ModelFolder(saved_model / "", context, format_name, READERS)
    elif isinstance(old, Found) and old.format and context and old.location == context.home:
        name = format_name or old.format.name
        if model_folder.is_main_file(path, name):
            folder = ModelFolder(path.folder / "", context, name, READERS)
    if folder:
        return Destination(folder.weights, formats.named(folder.format), folder.occupant(), folder)
    if path.name in (".", ".."):
        raise ValueError(f"{path} names a folder; add a name for the checkpoint inside it")
    if isinstance(old, Folder):
        raise BundleError(f"{path} is a folder of checkpoints; add a name for the new one inside it")
    path = old.location if old and old.format is BUNDLE else path
    named = formats.by_suffix(path.name)
    kept = old.format if old and _is_writable(old) else None
    if named is None and path.name.lower().endswith(".bin") and kept in (None, BUNDLE):
        implied: Format | None = formats.named("torch")  # Other programs' files end in .bin too.
    else:
        implied = named
    form = given or (implied if implied and implied.writer else kept or implied) or BUNDLE
    if not form.writer or (form is BUNDLE and implied and kept is not BUNDLE):
        raise ValueError(
            f"{path} has the suffix of a format that is not the one to be written; end the name in .pt, "
            ".safetensors or .npz, or in no such suffix for a bundle"
        )
    _check_occupant(path, form, old, named)
    return Destination(
        path, form, old.location if old else path if form is not BUNDLE and path.exists() else None
    )


def _check_occupant(path: Location, form: Format, old: Found | None, named: Format | None) -> None:
    if old and (old.format is BUNDLE) != (form is BUNDLE):
        raise BundleError(
            f"a new {form.name} checkpoint and {old} would hide each other; remove that, "
            "or choose another name"
        )
    if INDEX.fullmatch(path.name) and named is not form:
        raise BundleError(f"{path} is the index file of shards; write to its folder, with a final slash")
    if form is not BUNDLE and path.storage.is_folder(path.path):
        raise BundleError(f"{path} is a folder; end the path with a slash to write a model folder")
    file = path + ".index" if form is BUNDLE else path
    if _is_writable(old) or named is form or not (file.version() or (0,))[0]:
        return
    # Another writer may have committed since the first look.
    if not any(map(_is_writable, candidates(path))):
        raise BundleError(
            f"{file} is not a checkpoint that can be written; remove it, or choose another name"
        )


def _is_writable(found: Found | Folder | None) -> bool:
    return isinstance(found, Found) and bool(found.format and found.format.writer)


def sole_destination(path: Location, format_name: str) -> Location:
    """The destination of a writer that makes one format, and no model folder."""
    if not path.name or (target := destination(path, None, format_name)).folder:
        raise ValueError(f"{path} names a folder; add a name for the checkpoint inside it")
    return target.location
