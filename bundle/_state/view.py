"""Sources that read from another source."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bundle._core import region
from bundle._core.dtypes import Array
from bundle._core.region import Box
from bundle._core.source import Context, Source, TensorInfo, Tree, delivered
from bundle._state import tree as trees
from bundle._state.tree import DROP, Leaf, Path


class Rekeyed(Source):
    """Some of a source's tensors under new keys, and new scalar strings. Closing it closes the source."""

    def __init__(
        self, source: Source, origins: Mapping[str, str], context: Context, strings: Mapping[str, bytes] = {}
    ) -> None:
        self._source, self._context, self._strings = source, context, strings
        self._origins = {key: origin for key, origin in origins.items() if key not in strings}
        self._keys = list({**origins, **strings})
        self._name, self._chunk_bytes = source._name, source._chunk_bytes
        self._has_location = source._has_location

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def _find(self, key: str) -> TensorInfo | None:
        if key in self._strings:
            return TensorInfo("string", (), len(self._strings[key]))
        return self._source._find(self._origins[key]) if key in self._origins else None

    def _read(self, key: str, box: Box, out: Array | None) -> Array:
        if key in self._strings:
            return delivered(np.array(self._strings[key], object)[region.index(box)], out)
        return self._source._read(self._origins[key], box, out)

    def _read_all(self, keys: Sequence[str]) -> dict[str, Array]:
        arrays = self._source._read_all([self._origins[key] for key in keys if key not in self._strings])
        return {key: self[key] if key in self._strings else arrays[self._origins[key]] for key in keys}

    def _chunks(self, key: str, count: int) -> Iterator[Array]:
        if key in self._strings:
            return iter([self[key]])
        return self._source._chunks(self._origins[key], count)

    def _check(self, keys: Sequence[str]) -> None:
        self._source._check([self._origins[key] for key in keys if key not in self._strings])

    def _caveats(self) -> list[str]:
        return self._source._caveats()

    def close(self) -> None:
        self._source.close()


def edited(
    source: Source,
    renames: Mapping[str, str],
    keeps_value: Callable[[str], bool],
    strings: Mapping[str, bytes] = {},
) -> Rekeyed:
    """Only the tensors in `renames`, under their new keys, and the other values whose path is kept."""
    origins: dict[str, str] = {}
    for old, new in renames.items():
        if origins.setdefault(new, old) != old:
            raise ValueError(f"{origins[new]!r} and {old!r} would both be renamed to {new!r}")

    def change(path: Path, value: Any) -> Any:
        if isinstance(value, Leaf):
            return Leaf(renames[value.key], value.kind) if value.key in renames else DROP
        return value if keeps_value(trees.label(path)) else DROP

    context = source._context
    if context.tree:
        root = trees.transform(context.tree.root, change)
        context = replace(context, tree=Tree({} if root is DROP else root))
    omitted = {path: what for path, what in context.omitted.items() if keeps_value(path)}
    return Rekeyed(source, origins, replace(context, omitted=omitted), strings)
