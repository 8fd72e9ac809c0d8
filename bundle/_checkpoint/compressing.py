"""Prepares a compressed save: it checks the base, and collects a model's other files."""

import tempfile
from contextlib import suppress
from pathlib import Path

from bundle._checkpoint import state_file
from bundle._checkpoint.destination import READERS, Destination
from bundle._checkpoint.load import find
from bundle._checkpoint.run.names import TRAINER_STATE
from bundle._core.derived import Derived
from bundle._core.errors import BundleError, UnsupportedError
from bundle._core.reporting import notify, risk
from bundle._core.tensors import Tensors
from bundle._formats.bundle import FORMAT as BUNDLE
from bundle._formats.bundle.compression import Compression, bases
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.composite import Composite
from bundle._formats.weight_maps import INDEX_SUFFIX
from bundle._models import companions
from bundle._models.files import CONFIG
from bundle._models.model_folder import ModelFolder
from bundle._protos import bundle_pb as pb
from bundle._storage import Location, resolve
from bundle._transfer.stored import StoredTensors


def compression_for(target: Destination, tensors: Tensors, base: Tensors | None) -> Compression:
    if target.folder:
        raise ValueError(
            "a compressed checkpoint is a bundle, which no library loads from a model folder; write it to a "
            "new name with no final slash, and it will hold the model's config and tokenizer too"
        )
    if target.format is not BUNDLE:
        raise ValueError(f"only a bundle can be compressed, and {target.location} is not one")
    header, files = pb.Compression(), dict[str, bytes]()
    if companions.origin(tensors.context) or tensors.context.files:
        header.weights_name, files = _model_files(tensors)
        header.file_names.extend(files)
    if base is not None:
        _check_base(target, tensors, base)
        place = _place_of(base)
        header.base_name = place.name if place else base.name
        header.base_path = bases.path_between(target.location, place) if place else ""
        if place:
            _expect_lasting(target, base, place)
        if base.traits.locations and not header.base_path:
            notify(f"{target.location} cannot point to its base, so it opens only with base= or --base")
    return Compression(header.SerializeToString(), base, files)


def _expect_lasting(target: Destination, base: Tensors, place: Location) -> None:
    """Refuses a step that its manager will delete in time, and points out any other step of a run."""
    if not isinstance(base, BundleTensors):
        is_step = (place / TRAINER_STATE).exists()
        is_passing = is_step and _may_be_pruned(place)
    elif base.index.step_note:
        is_step, is_passing = True, _may_be_pruned(place)
    else:
        is_step, is_passing = False, _tensorflow_may_prune(place)
    if is_passing:
        risk(
            f"the manager of {place} may delete that step, and {target.location} could then not be read; "
            f"copy it with `tensorbundle convert {place} -o COPY`, and use the copy as the base"
        )
    elif is_step:
        notify(f"{target.location} needs the step {place}, so keep that step when you prune its run")


def _tensorflow_may_prune(prefix: Location) -> bool:
    """TensorFlow's manager lists its steps with their times, and its `Saver` lists several with none."""
    try:
        state = state_file.read(prefix.folder)
    except (BundleError, OSError):
        return False
    if state.times:
        return state.times.get(prefix.name, 0) > state.preserved
    return len(set(state.names)) > 1 and prefix.name in state.names


def _may_be_pruned(step: Location) -> bool:
    """Whether the run's options keep the step only for now. A best step can be outdone, so it counts too."""
    from bundle._checkpoint.run.scan import ledger_at  # A plain save needs none of the code for runs.

    ledger = ledger_at(step.folder)
    if ledger.policy.max_to_keep is None:
        return False
    return any(
        found.name == step.name and found.is_ours and not ledger.policy.is_milestone(found.number)
        for found in ledger.steps
    )


def _model_files(tensors: Tensors) -> tuple[str, dict[str, bytes]]:
    """The name of the weights, and the other files, that a save to a new model folder would give."""
    with tempfile.TemporaryDirectory() as scratch:
        name = ModelFolder(resolve(scratch) / "", tensors.context, None, READERS).write_all_but_weights(
            tensors
        )
        paths = sorted(filter(Path.is_file, Path(scratch).rglob("*")))
        return name, {path.relative_to(scratch).as_posix(): path.read_bytes() for path in paths}


def _place_of(base: Tensors) -> Location | None:
    """The base's location, or None unless opening that gives these very tensors."""
    if not isinstance(base, StoredTensors | Composite):
        return None
    # A model's folder stays its name if its weights are resharded, or change their format.
    is_model = (base.location.folder / CONFIG).exists() and find(
        base.location.folder / ""
    ).location == base.location
    return base.location.folder if is_model else base.location


def expect_no_base(target: Destination, tensors: Tensors) -> None:
    """Any write may be given a delta to read, whose base other deltas need too."""
    deltas = [
        stored for stored in _stored_in(tensors) if isinstance(stored, BundleTensors) and stored.is_delta
    ]
    if not (deltas and target.replaces):
        return
    for delta in deltas:
        with suppress(FileNotFoundError, UnsupportedError):  # Reading it will say so, if it needs them.
            for place in (place for base in _chain_from(delta.base) for place in base.traits.locations):
                if _replaces(target, place):
                    risk(f"{place} is a base of {delta.name}, which could then not be read; use another name")


def _replaces(target: Destination, place: Location) -> bool:
    new = target.location
    pairs = [(place, new), (place + ".index", new + ".index"), (place, new + INDEX_SUFFIX)]
    if target.folder:  # All the weights in it go, whatever their names.
        pairs.append((place, target.location.folder / place.name))
    return any(ours.exists() and ours.is_same_file(theirs) for ours, theirs in pairs)


def _check_base(target: Destination, tensors: Tensors, base: Tensors) -> None:
    if any(_replaces(target, place) for link in _chain_from(base) for place in link.traits.locations):
        raise BundleError(
            f"{target.location} is a base of the new delta, which would be lost; use another name"
        )
    risk(*base.traits.risks)
    keys = tensors.keys()
    shared = [
        key
        for key, new, old in zip(keys, tensors.infos(keys), base.find(keys), strict=True)
        if old and (old.dtype_name, old.shape) == (new.dtype_name, new.shape)
    ]
    if not shared:
        notify(f"{base.name} has no tensor with the same key, dtype and shape, so all are stored alone")
    elif (
        not base.traits.locations
        and all(places := base.identities(shared))
        and places == tensors.identities(shared)
    ):
        raise ValueError(
            "the base is the very memory that is being saved, so the delta would hold nothing; a state dict "
            "changes with its model, so give a copy that was made before the weights changed"
        )
    base.verify([(key, None, None) for key in shared])  # A delta of damage would not fit the mended base.


def _chain_from(base: Tensors) -> list[Tensors]:
    """The base, and every checkpoint that reading it may need."""
    chain, level = list[Tensors](), [base]
    for _ in range(bases.MAX_CHAIN):
        found = [stored for tensors in level for stored in _stored_in(tensors)]
        chain += found
        level = [stored.base for stored in found if isinstance(stored, BundleTensors) and stored.is_delta]
        if not level:
            return chain
    raise UnsupportedError(
        f"{base.name} ends a chain of {bases.MAX_CHAIN} deltas, which is the limit; "
        "save a full copy, and use that"
    )


def _stored_in(tensors: Tensors) -> list[Tensors]:
    return (
        [stored for inner in tensors.inputs for stored in _stored_in(inner)]
        if isinstance(tensors, Derived)
        else [tensors]
    )
