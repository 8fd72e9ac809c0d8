"""What a folder holds, and which of it is meant."""

import errno
from collections import Counter
from collections.abc import Collection

from bundle._core.errors import BundleError, UnsupportedError
from bundle._core.reporting import listed, notify
from bundle._formats import FOREIGN_ENDINGS, format_of, formats
from bundle._formats.weight_maps import INDEX_SUFFIX, SHARD
from bundle._storage import Location
from bundle._storage.commit.folder_swap import swaps_in_progress
from bundle._storage.commit.leases import is_staged

# A model's weights, under the names and in the order that transformers, peft and diffusers look for them.
WEIGHT_STEMS = {
    "model": "pytorch_model",
    "adapter_model": "adapter_model",
    "diffusion_pytorch_model": "diffusion_pytorch_model",
}
_WEIGHTS = [
    name + ending
    for stem, torch_stem in WEIGHT_STEMS.items()
    for name in (f"{stem}.safetensors", f"{torch_stem}.bin")
    for ending in ("", INDEX_SUFFIX)
]
_ORBAX_MARKS = {"_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"}


def checkpoints_in(folder: Location, names: list[str]) -> dict[str, Collection[str]]:
    """Every checkpoint that could be read, with its other files."""
    names = [name for name in names if not is_staged(name)]
    if swaps_in_progress(names):
        names = [name for name in names if (folder / name).exists()]
    return {name: files for form in formats() for name, files in form.among(folder, names).items()}


def holds_checkpoint(folder: Location) -> bool:
    """Of any tool, readable or not."""
    names = folder.names()
    is_foreign = not _ORBAX_MARKS.isdisjoint(names) or any(name.endswith(FOREIGN_ENDINGS) for name in names)
    return is_foreign or bool(checkpoints_in(folder, names))


def folders_of_checkpoints(folder: Location, names: list[str], most: int | None = 50) -> list[str]:
    searched = sorted((name for name in names if not name.startswith(".")), reverse=True)[:most]
    return sorted(name for name in searched if holds_checkpoint(folder / name))


def mention_models(folder: Location, opened: Location) -> None:
    if models := [name for name in _WEIGHTS if name in folder.names()]:
        notify(
            f"{folder} opens as the bundle {opened.name}, but also holds {models[0]}; name the one that "
            f"you mean"
        )


def find(path: Location) -> Location:
    """For a path that is no file, and names no checkpoint of TensorFlow's."""
    if (path + INDEX_SUFFIX).exists():
        return path + INDEX_SUFFIX
    names = path.names()
    found = [name for name in checkpoints_in(path, names) if name != "training_args.bin"]
    model = next((name for name in _WEIGHTS if name in found), None)
    if model is None and found:
        if problems := lone_shards(path, found):
            raise BundleError(problems[0])
        # Beside weights that can only be a model's, a trainer keeps its own state in torch's files.
        models = [n for n in found if n.endswith(INDEX_SUFFIX)] or [
            n for n in found if n.endswith((".safetensors", ".metadata"))
        ]
        if len(candidates := models or found) > 1:
            raise BundleError(f"{path} holds several checkpoints; name one of {listed(candidates, 20)}")
        model = candidates[0]
    if model is None:
        raise _nothing_readable(path, names)
    others = [name for name in found if name.endswith((".safetensors", ".metadata")) and name != model]
    if others := [name for name in others if not SHARD.fullmatch(name)]:
        notify(f"{path} opens as {model}, but also holds {listed(others)}")
    return path / model


def lone_shards(folder: Location, names: list[str]) -> list[str]:
    """What is wrong with each set of shards, among these checkpoints, that no index file names."""
    sets = Counter((m["stem"] + m["suffix"], int(m["count"])) for m in map(SHARD.fullmatch, names) if m)
    return [
        f"{folder} holds {present} of {count} shards of {name}, and {name}{INDEX_SUFFIX} is missing"
        for (name, count), present in sets.items()
        if count > 1 and name + INDEX_SUFFIX not in names and name not in names
    ]


def _nothing_readable(folder: Location, names: list[str]) -> Exception:
    if not _ORBAX_MARKS.isdisjoint(names):
        return UnsupportedError(f"{folder} is an orbax checkpoint, which is not read")
    for name in sorted(names):
        if name.endswith(FOREIGN_ENDINGS) and (folder / name).exists():
            form = format_of(folder / name)
            form.open(folder / name).close()  # This or the line before raises, naming the format.
    if inner := folders_of_checkpoints(folder, names):
        if not _ORBAX_MARKS.isdisjoint((folder / inner[0]).names()):
            return UnsupportedError(f"{folder} holds orbax checkpoints, which are not read")
        problem = f"There are checkpoints in the folders {listed(inner)}; name one of those. No checkpoint at"
        return FileNotFoundError(errno.ENOENT, problem, str(folder))
    return FileNotFoundError(errno.ENOENT, "No checkpoint at", str(folder))
