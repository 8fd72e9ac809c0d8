"""Writes a source as a torch.save file."""

from bundle._archive import emit as pickles
from bundle._archive.zip_writer import ALIGNMENT, ZipWriter
from bundle._core.source import Source
from bundle._state import record
from bundle._state import tree as trees
from bundle._storage import Location
from bundle._storage.staging import replacing
from bundle.pytorch._reader import STATE_RECORD


def write_torch(source: Source, target: Location, durable: bool) -> None:
    root, context = trees.root_of(source), source._context
    numbers: dict[str, int] = {}

    def tensor(leaf: trees.Leaf) -> pickles.Pickled:
        return pickles.tensor(
            source.info(leaf.key), numbers.setdefault(leaf.key, len(numbers)), for_script=False
        )

    pickled = pickles.document(pickles.emit(root, tensor))
    with replacing(target, durable) as file:
        archive = ZipWriter(file)
        archive.add("data.pkl", pickled)
        archive.add(".format_version", b"1")
        archive.add(".storage_alignment", b"%d" % ALIGNMENT)
        archive.add("byteorder", b"little")
        archive.add_tensors(source, list(numbers))
        if context.tree or context.kind != "torch":
            archive.add(STATE_RECORD, record.encode(record.Record(root)))
        archive.add("version", b"3\n")
        archive.finish()
