"""The model folder that a compressed bundle was made from, as a folder again."""

from collections.abc import Callable, Sequence

from bundle._formats.bundle.index import prefix_of
from bundle._formats.weight_maps import is_plain_name
from bundle._storage import Location, ReadFile
from bundle._storage.base import ReadOnlyStorage, Version


class PackedFolder(ReadOnlyStorage):
    """It holds the packed files, and the bundle itself under the name that the weights had."""

    def __init__(
        self, prefix: Location, weights: str, names: Sequence[str], open_file: Callable[[str], ReadFile]
    ) -> None:
        self._prefix, self._open_file = prefix, open_file
        self._root = f"{prefix}".replace("\\", "/")
        self._files = {
            f"{self._root}/{name}": name for name in names if all(map(is_plain_name, name.split("/")))
        }
        self.weights = Location(self, f"{self._root}/{weights}")

    def _bundles_own(self, path: str) -> Location | None:
        is_own = path != self.weights.path and prefix_of(Location(self, path)) == self.weights
        return self._prefix + path.removeprefix(self.weights.path) if is_own else None

    def open(self, path: str) -> ReadFile:
        if file := self._bundles_own(path):
            return file.open()
        if path not in self._files:
            raise FileNotFoundError(path)
        return self._open_file(self._files[path])

    def version(self, path: str) -> Version | None:
        if file := self._bundles_own(path):
            return file.version()
        return (self.open(path).size, path) if path in self._files else None

    def names(self, folder: str) -> list[str]:
        start = self.join(folder, "")
        below = (path.removeprefix(start) for path in self._files if path.startswith(start))
        return list(dict.fromkeys(path.partition("/")[0] for path in below))
