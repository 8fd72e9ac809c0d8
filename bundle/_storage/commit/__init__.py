"""Where every write begins."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bundle._storage.base import Listing, Location, WriteFile, finishing
from bundle._storage.commit import leases
from bundle._storage.commit.by_rename import RenamingStaging
from bundle._storage.commit.by_upload import UploadingStaging
from bundle._storage.commit.staging import FileSet, Staging


def stage(
    target: Location,
    durable: bool,
    files_of: Callable[[Location], FileSet] | None = None,
    listing: Listing | None = None,
) -> Staging:
    """Begin to replace a checkpoint, first freeing the space that dead writers took.

    `files_of` names a checkpoint's files, if it has several. A `listing` of the folder that the
    caller has just made saves another; with one, there is no sweep.
    """
    if target.name in ("", ".", ".."):
        raise ValueError(f"{target} names a folder; add a name for the checkpoint inside it")
    storage, files = target.storage, files_of(target) if files_of else None
    kind = UploadingStaging if storage.is_store else RenamingStaging
    if listing is not None:
        return kind(target, durable, listing, files)
    storage.make_folder(target.folder.path, durable)
    found = target.folder.listing()

    def tidy(abandoned: Location) -> None:
        # On a store, the next commit under that name does it.
        if files_of and not storage.is_store:
            with RenamingStaging(abandoned, True, found, files_of(abandoned)) as staging:
                staging.tidy()

    staging = kind(target, durable, found, files)
    try:
        # Without its format's names, another checkpoint's lease must stay as the sign that it needs tidying.
        leases.sweep(staging._lease, found.names, None if files and files.sweeps_all else target.name, tidy)
    except BaseException:
        staging.close()
        raise
    return staging


@contextmanager
def replacing(target: Location, durable: bool, listing: Listing | None = None) -> Iterator[WriteFile]:
    """Write one file, which takes the place of `target` whole or not at all."""
    with stage(target, durable, listing=listing) as staging:
        staged, file = staging.create_sole()
        with finishing(file):
            yield file
        staging.publish(staged)


@contextmanager
def claiming_all(folder: Location, listing: Listing) -> Iterator[leases.Claim]:
    """Be the only one to change any checkpoint of a local folder. Use it off the main thread."""
    with (
        stage(target := folder / leases.EVERY_NAME, False, listing=listing) as staging,
        leases.claiming(staging._lease, target, wait=True) as claim,
    ):
        assert claim is not None
        yield claim
