"""h5py finds the datasets. Keras stores each in one run, which is then read as any other format's is."""

import errno
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bundle._core import dtypes, region
from bundle._core.checksum import CRC32
from bundle._core.dtypes import Array
from bundle._core.errors import UnsupportedError, UnsupportedTypeError
from bundle._core.keras_names import LEGACY_LAYERS, LEGACY_OPTIMIZER, keys_in_layer, place_of
from bundle._core.reporting import in_natural_order
from bundle._formats.composite import pooled
from bundle._formats.extras import library
from bundle._formats.keras import MAGIC, WEIGHTS, naming, shards_of
from bundle._formats.listed import ListedTensors, whole_at
from bundle._formats.records import DATA_ALLOWANCE
from bundle._formats.zips import Zip
from bundle._storage import Location, ReadFile
from bundle._storage.stream import Section, Stream, StreamReadFile
from bundle._transfer.fetcher import Fetcher
from bundle._transfer.pieces import Piece
from bundle._transfer.stored import Stored

_MAX_INFLATION = 256


class KerasTensors(ListedTensors):
    def __init__(self, location: Location) -> None:
        super().__init__(location, file := location.open(), CRC32)
        self._h5py = library("h5py", "keras", location)
        self._covered: list[Piece] = []  # The run of a .keras file that its CRC covers.
        self._found: dict[str, Stored] = {}  # By the dataset's path.
        self._paths: dict[str, str] = {}
        self._layer_names: dict[str, str] = {}
        self._keys: dict[str, str] = {}
        self._places: dict[str, str] = {}
        self._caveats = ["HDF5 has no checksums: only its structure and size could be checked"]
        start, groups = file.read(0, min(8, file.size)), dict[str, list[str]]()
        if start.startswith(b"PK"):
            self._files = [self._unzipped(Zip(file))]
        elif start != MAGIC:
            groups = shards_of(file)
            names = sorted({name for members in groups.values() for name in members})
            if lost := [name for name in names if not (location.folder / name).exists()]:
                problem = f"A shard of the {len(names)} that {location.name} names is missing"
                raise FileNotFoundError(errno.ENOENT, problem, str(location.folder / lost[0]))
            self._files = pooled(location.folder, names) if names else []
        elif re.fullmatch(r".*_\d{5}\.weights\.h5", location.name):
            if (listing := location.folder / f"{location.name[:-17]}.weights.json").exists():
                raise UnsupportedError(f"{location} is only one shard; {listing.name} opens the whole")
        elif location.name == WEIGHTS and (config := location.folder / "config.json").exists():
            self._read_config((config_file := config.open()).read(0, min(config_file.size, 1 << 26)))
        for number in range(len(self._files or ())):
            with self._opened(number) as h5:
                self._list(h5, number)
        owners = {path.rpartition("/")[0] for path in self._found}
        if lost := [name for name in groups if name.startswith("/") and name[1:] not in owners]:
            raise file.damaged(f"it names the variables {lost[0]!r}, which no shard holds")
        self._name_all()

    def _unzipped(self, archive: Zip) -> ReadFile:
        record, self._caveats = archive.require(WEIGHTS), []
        if config := archive.find("config.json"):
            self._read_config(archive.read(config))
        for name in archive.records:
            if name.startswith("assets/"):
                self._omitted[name] = "a Keras asset, such as a vocabulary"
        if record.deflated:  # Another tool has zipped it again.
            return StreamReadFile(io.BytesIO(archive.read(record, DATA_ALLOWANCE)))
        run = whole_at(WEIGHTS, dtypes.BY_NAME["uint8"], (record.size,), 0, crc=record.crc)
        self._covered = list(run.pieces)
        return Section(archive.file, archive.offset(record), record.size)

    def _read_config(self, text: bytes | bytearray) -> None:
        with suppress(ValueError, TypeError, LookupError, RecursionError):  # It only supplies names.
            self._layer_names = dict(naming.names_in_config(json.loads(text)))

    @contextmanager
    def _opened(self, number: int) -> Iterator[Any]:
        file = self._file(number)
        try:
            with self._h5py.File(Stream(file), "r") as h5:
                yield h5
        except (
            OSError,
            RuntimeError,
            LookupError,
            ValueError,
            TypeError,
            OverflowError,
            SystemError,
        ) as error:
            if getattr(error, "errno", None):
                raise
            raise file.damaged(f"its HDF5 is malformed or cut short ({error})") from None

    def _list(self, h5: Any, number: int) -> None:
        links: dict[str, Any] = {}
        h5.visititems_links(links.__setitem__)
        if outward := [path for path, link in links.items() if not isinstance(link, self._h5py.HardLink)]:
            raise UnsupportedError(
                f"{self.name}: {outward[0]!r} is a link, which Keras never writes; it is not followed"
            )
        for path in in_natural_order(links):
            item = h5[path]
            if isinstance(item, self._h5py.Dataset):
                self._add(path, item, number)
            elif path.endswith("/vars") and "name" in item.attrs:
                self._layer_names[place_of(path[:-5])] = _text(item.attrs["name"])
        layers = h5.get(LEGACY_LAYERS, h5)
        groups = [layers[name] for name in _listed(layers, "layer_names")]
        weighted = [group for group in groups if _listed(group, "weight_names")]
        for at, group in enumerate(weighted):
            self._add_legacy(group, f"{LEGACY_LAYERS}/{at}", group.name.removeprefix(layers.name).strip("/"))
        if "top_level_model_weights" in layers:
            self._add_legacy(layers["top_level_model_weights"], f"{LEGACY_LAYERS}/top", None)
        if LEGACY_OPTIMIZER in h5:
            self._add_legacy(h5[LEGACY_OPTIMIZER], LEGACY_OPTIMIZER, None)

    def _add(self, path: str, dataset: Any, number: int) -> None:
        if dataset.external or dataset.is_virtual:
            raise UnsupportedError(
                f"{self.name}: the values of {path!r} lie in another file, which is not read"
            )
        is_bfloat16 = dataset.dtype.kind == "V" and _text(dataset.attrs.get("dtype", "")) == "bfloat16"
        try:
            dtype = dtypes.BY_NAME["bfloat16"] if is_bfloat16 else dtypes.from_numpy(dataset.dtype)
            if dataset.shape is None or dtype.itemsize != dataset.dtype.itemsize:
                raise UnsupportedTypeError
        except UnsupportedTypeError:
            self._omitted[path] = f"a dataset of type {dataset.dtype}"
            return
        file, stored_size = self._file(number), dataset.id.get_storage_size()
        if dataset.chunks:
            grid = [-(-size // step) for size, step in zip(dataset.shape, dataset.chunks, strict=True)]
            is_whole = dataset.id.get_num_chunks() == region.volume(region.whole(tuple(grid)))
        else:
            is_whole = stored_size == dataset.nbytes
        if not is_whole or path in self._found:
            raise file.damaged(f"the values of {path!r} were not all written, or are there twice")
        if dataset.nbytes > max(DATA_ALLOWANCE, _MAX_INFLATION * file.size):
            raise UnsupportedError(
                f"{self.name}: {path!r} would inflate to {dataset.nbytes} bytes, which is past the limit"
            )
        offset = dataset.id.get_offset() if dtypes.is_little_endian(dataset.dtype) else None
        self._found[path] = whole_at(path, dtype, dataset.shape, offset, number)

    def _add_legacy(self, group: Any, place: str, layer: str | None) -> None:
        names = _listed(group, "weight_names")
        paths = [group[name].name[1:] for name in names]
        self._places |= {f"{place}/{at}": path for at, path in enumerate(paths)}
        if layer is not None:
            self._keys |= zip(paths, keys_in_layer(layer, names), strict=True)

    def _name_all(self) -> None:
        if not self._places:
            self._places = {place_of(path): path for path in self._found if "/vars/" in f"/{path}"}
            is_float = {
                place: self._found[path].pieces[0].dtype.family == "float"
                for place, path in self._places.items()
            }
            self._keys = {
                self._places[place]: key
                for place, key in naming.numbered_keys(is_float, self._layer_names).items()
            }
        keys = naming.distinct(self._keys, list(self._found))
        for path in dict.fromkeys([*self._places.values(), *self._found]):
            if stored := self._found.get(path):
                self._stored[keys[path]] = stored._replace(pieces=[stored.pieces[0]._replace(key=keys[path])])
                self._paths[keys[path]] = path
        places = {place: keys[path] for place, path in self._places.items() if path in keys}
        self._context = replace(self._context, places=places)

    def _before_reading(self, pieces: Sequence[Piece]) -> None:
        self._verify_once(self._covered)

    def _decode(self, piece: Piece, fetcher: Fetcher) -> Array:
        with self._opened(piece.file) as h5:
            values = np.asarray(h5[self._paths[piece.key]][()])
        return (
            values.view(piece.dtype.numpy) if values.dtype.kind == "V" else values.astype(piece.dtype.numpy)
        )


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _listed(group: Any, attribute: str) -> list[str]:
    """A long list is cut into numbered attributes."""
    parts = [group.attrs[attribute]] if attribute in group.attrs else []
    while attribute not in group.attrs and f"{attribute}{len(parts)}" in group.attrs:
        parts.append(group.attrs[f"{attribute}{len(parts)}"])
    return [_text(name) for part in parts for name in part]
