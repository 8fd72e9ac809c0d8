"""Chooses the checkpoint that a folder stands for: a model's weights, a run's newest step or its only one."""

import errno
import re
from contextlib import suppress

from bundle._checkpoint import folders, state_file
from bundle._checkpoint.folders import not_found
from bundle._checkpoint.run.names import LIGHTNINGS_LAST, OWN_SERIES, lightnings_last, series_and_step
from bundle._checkpoint.run.scan import ledger_at
from bundle._core.errors import BundleError, CorruptError
from bundle._core.reporting import listed
from bundle._formats.dcp import METADATA
from bundle._formats.weight_maps import INDEX, is_plain_name
from bundle._models.companions import text_of
from bundle._models.files import FSDP_MODEL, GRAPH, SIDE_FILE, VARIABLES, model_weights
from bundle._storage import Location
from bundle._storage.base import Listing

_EXPORTS = ("Keras", "Flax", "npz")  # Such files count only where there is no other checkpoint.


def holds_any(folder: Location) -> bool:
    """Whether it has a checkpoint or a run's steps, readable or not."""
    listing = folder.listing()
    if GRAPH in listing.names or folders.checkpoints_in(folder, listing.names):
        return True
    with suppress(BundleError):
        return bool(ledger_at(folder, listing).places[0].present) or _has_variables(folder, listing)
    return True


def _has_variables(folder: Location, listing: Listing) -> bool:
    may_have = "variables" in listing.names or not folder.storage.is_listable
    return may_have and (folder / f"{VARIABLES}.index").exists()


def checkpoints_of(folder: Location, listing: Listing) -> list[Location]:
    """The one that is meant; and for a run, the earlier steps to fall back on, the newest first."""
    names = listing.names
    if GRAPH in names and _has_variables(folder, listing):
        return [folder / VARIABLES]
    found = folders.checkpoints_in(folder, names)
    if weights := model_weights(folder, names, found):
        ours = [name for name in found if series_and_step(name)[0] == OWN_SERIES]
        return [_only(folder, weights + ours)]
    if tagged := tagged_step(folder, names):
        return [tagged]
    if FSDP_MODEL in names:
        return [folder / FSDP_MODEL]
    roles = [name for name in folders.ROLES if name in names and folders.holds_checkpoint(folder / name)]
    if roles and found.keys() <= {"data.pt"}:
        return [_only(folder, roles)]
    ledger = ledger_at(folder, listing)
    (run,), steps = ledger.places, {step.number: step.name for step in ledger.places[0].steps}
    step_names = set(steps.values())
    others = [name for name in found if name not in step_names and not SIDE_FILE.fullmatch(name)]
    bundles = [name for name in others if found[name].format.name == "bundle"]
    latest = next(iter(run.state.names), None)
    if (
        latest
        and latest not in step_names
        and series_and_step(latest)[1] is None
        and (latest in found or latest in names)
    ):
        return [folder / latest]
    readable = [name for name in others if found[name].format.name not in ("foreign", *_EXPORTS)]
    in_order = list(map(run.path, ledger.resume_order()))
    if run.is_foreign and readable == [LIGHTNINGS_LAST]:
        # It is Lightning's copy of its newest step, unless it says otherwise.
        is_placed = lightnings_last(folder, names, steps) is not None
        return in_order if is_placed else [folder / LIGHTNINGS_LAST, *in_order]
    is_named = not run.is_foreign and (bool(run.state.names) or not bundles)
    if run.present and (is_named or not readable):
        return in_order
    if problems := folders.gaps(folder, names, found):
        raise CorruptError(problems[0])
    # Beside weights that can only be a model's, a trainer keeps its own state in torch's files.
    models = [name for name in readable if found[name].format.name != "torch" or INDEX.fullmatch(name)]
    exports = [name for name in others if found[name].format.name in _EXPORTS]
    if choices := [
        *(step.name for step in run.present),
        *([METADATA] if METADATA in found else models or readable or exports or others or found),
    ]:
        if len(bundles) > 1 and state_file.NAME in names and not state_file.is_foreign(folder):
            state_file.read(folder)  # If it is unreadable, that is the cause.
        return [_only(folder, choices if readable or exports or run.present else choices[:1])]
    if _has_variables(folder, listing):
        return [folder / VARIABLES]
    if inner := folders.folders_of_checkpoints(folder, names):
        problem = f"There are checkpoints in the folders {listed(inner)}; name one of those. No checkpoint at"
        raise FileNotFoundError(errno.ENOENT, problem, str(folder))
    raise not_found(folder)


def _only(folder: Location, names: list[str]) -> Location:
    if len(names) > 1:
        raise BundleError(f"{folder} holds several checkpoints; name one of {listed(sorted(names), 20)}")
    return folder / names[0]


def tagged_step(folder: Location, names: list[str]) -> Location | None:
    """DeepSpeed, Megatron and verl name their last finished step in a file."""
    for name in {"latest", "latest_checkpointed_iteration.txt"}.intersection(names):
        if (version := (folder / name).version()) and version[0] < 1000:
            text = text_of(folder / name).strip()
            tags = [f"iter_{text:0>7}", f"global_step_{text}", text] if name != "latest" else [text]
            if is_plain_name(tag := next((candidate for candidate in tags if candidate in names), None)):
                return folder / str(tag)
            if name != "latest" or re.fullmatch(r"global_step\d+", text):
                raise FileNotFoundError(
                    errno.ENOENT, f"The step {text!r} is missing, though it is named in", str(folder / name)
                )
    return None
