"""Bundles read as if they had been merged, with nothing written."""

import io
from collections.abc import Sequence

from bundle._core.errors import OverwrittenError
from bundle._formats.bundle.entries import encode_header, encode_key
from bundle._formats.bundle.index import data_file, prefix_of
from bundle._formats.bundle.merge_plan import MergePlan
from bundle._formats.bundle.reader import BundleTensors
from bundle._storage import Location, ReadFile
from bundle._storage.base import ReadOnlyStorage, Version
from bundle._storage.stream import StreamReadFile


def joined(prefixes: Sequence[Location], keys: set[str], prefer_last: bool) -> BundleTensors:
    """Holds only the tensors with these keys, which must be sliced."""
    storage = _Joined(prefixes, keys, prefer_last)
    return BundleTensors(Location(storage, storage.prefix))


class _Joined(ReadOnlyStorage):
    """Holds the merged index, and gives the inputs' data files under the names that it has for them."""

    def __init__(self, prefixes: Sequence[Location], keys: set[str], prefer_last: bool) -> None:
        plan = MergePlan.of_bundles(prefixes, False, prefer_last, set(map(encode_key, keys)))
        self.prefix, count = " + ".join(map(str, prefixes[:3])), len(plan.data)
        self._versions = {prefix.path: version for prefix, version in plan.bundles}
        self._index = plan.index(encode_header(max(count, 1), plan.big_endian))
        location = Location(self, self.prefix)
        self._files = {
            data_file(location, at, count).path: data.location for at, data in enumerate(plan.data)
        }
        like = prefixes[0].storage
        self.read_size, self.reads_per_job, self.min_threads = (
            like.read_size,
            like.reads_per_job,
            like.min_threads,
        )

    def open(self, path: str) -> ReadFile:
        if path in self._files:
            file, prefix = self._files[path].open(), prefix_of(self._files[path])
            if ((prefix + ".index").version() or ())[:2] != self._versions[prefix.path][:2]:
                raise OverwrittenError.at(prefix)
            return file
        if path != f"{self.prefix}.index":
            raise FileNotFoundError(path)
        return StreamReadFile(io.BytesIO(self._index))

    def version(self, path: str) -> Version | None:
        """Asked only of the index. Each data file is checked against its own as it is opened."""
        return len(self._index), None

    def names(self, folder: str) -> list[str]:
        return []
