"""Checks, copies and deletes the steps that are other trainers' files or folders."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from bundle._checkpoint import checksums, folders
from bundle._checkpoint.damage import damage_in
from bundle._checkpoint.load import as_tensors
from bundle._checkpoint.run.names import TRAINER_STATE
from bundle._core.errors import BundleError, CorruptError
from bundle._core.reporting import notify
from bundle._formats.weight_maps import read_json
from bundle._storage import Location
from bundle._storage.commit import stage
from bundle._storage.commit.leases import is_staged, no_more_readable_than
from bundle._storage.commit.staging import run_requests
from bundle._transfer.measuring import measured

_MAX_DEPTH = 16
_TRAINERS_FILES = frozenset([TRAINER_STATE, "training_args.bin"])


def hidden(step: Path, state: str) -> Path:
    return step.with_name(f".{step.name}.{state}")


def files_of(step: Location) -> dict[str, Location]:
    """A step's files, by their paths from the run's folder. The one that marks it as whole comes last."""
    if not step.exists():
        files = dict(_walk(step, step.name))
        # The checksums come first, so that a folder with only some of its files is seen to be damaged.
        order = sorted(
            files, key=lambda path: (not path.endswith(checksums.NAME), path.endswith(TRAINER_STATE))
        )
        return {path: files[path] for path in order}
    entry = folders.checkpoints_in(step.folder, step.folder.names()).get(step.name)
    names = dict.fromkeys([*sorted(set(entry.files) - {step.name} if entry else ()), step.name])
    return {name: file for name in names if (file := step.folder / name).exists()}


def _walk(folder: Location, path: str) -> Iterator[tuple[str, Location]]:
    if path.count("/") > _MAX_DEPTH:
        raise BundleError(f"{folder} nests deeper than {_MAX_DEPTH} folders")
    for name in sorted(name for name in folder.names() if not is_staged(name)):
        if (inner := folder / name).exists():
            yield f"{path}/{name}", inner
        else:
            yield from _walk(inner, f"{path}/{name}")


def damage_of(step: Location) -> str | None:
    """Reads every byte that has a checksum. What is in a format that cannot be read is taken to be sound."""
    names = [] if step.exists() else step.names()
    if checksums.NAME in names:
        return "; ".join(checksums.problems_in(step)) or None
    if problems := folders.gaps(step, names, folders.checkpoints_in(step, names)):
        return problems[0]
    if names and step.name.startswith("checkpoint-") and not _TRAINERS_FILES.isdisjoint(names):
        try:
            read_json((step / TRAINER_STATE).open())
        except (CorruptError, FileNotFoundError) as error:
            return str(error)
    for path in [step / name for name in folders.checkpoints_in(step, names)] or [step]:
        with suppress(BundleError):
            if damage := damage_in(partial(as_tensors, path)):
                return str(damage)
    return None


def delete(step: Location) -> None:
    """A folder on a disk goes in one rename. Elsewhere, the file that shows it to be whole goes first."""
    path = Path(step.path)
    if step.storage.is_store or step.exists():
        *others, mark = files_of(step).values() or [step]
        mark.remove()
        run_requests(step, [file.remove for file in others])
    elif path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(hidden(path, "deleted"), ignore_errors=True)
        shutil.rmtree(path.rename(hidden(path, "deleted")), ignore_errors=True)


def remove_if_dangling(link: Location) -> None:
    if not link.storage.is_store and (path := Path(link.path)).is_symlink() and not path.exists():
        path.unlink()
        notify(f"{link} is removed too, since it was a link to a step that is gone")


def lacking(step: Location, target: Location) -> dict[str, Location]:
    """The step's files that the target folder lacks. Raises if it has one with other contents."""
    files = {}
    for path, file in files_of(step).items():
        if not (copy := target / path).exists():
            files[path] = file
        elif measured(copy) != measured(file):
            raise BundleError(f"{copy} is there already, and differs from {file}; copy to another folder")
    return files


def copy(step: Location, files: dict[str, Location], target: Location) -> None:
    """Each file is read back. On a disk, a new folder is filled under a hidden name."""
    final = target / step.name
    is_hidden = not (target.storage.is_store or step.exists() or final.names())
    top = target / hidden(Path(step.name), "unfinished").name if is_hidden else final
    for path, file in files.items():
        copied = top + path.removeprefix(step.name) if is_hidden else target / path
        expected = measured(file)
        if copied.exists() and measured(copied) == expected:
            continue
        with no_more_readable_than([file, file.folder]), stage(copied, True) as staging:
            staged, writing = staging.create_sole()
            file.copy_to(writing)
            staged.storage.evict(staged.path)
            if measured(staged) != expected:
                staged.remove()
                raise CorruptError(f"the copy of {file} in {target} reads back differently")
            staging.publish(staged)
    if is_hidden and files:
        target.storage.rename(top.path, final.path)
        target.storage.sync_folder(target.path)
