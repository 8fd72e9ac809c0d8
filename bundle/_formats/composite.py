"""A checkpoint that is put together from files of a simpler format."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bundle._core.derived import Derived, Operand, Recipe
from bundle._core.errors import BundleError, OverwrittenError
from bundle._core.tensors import Audit, Context, Tensors
from bundle._storage import Location, ReadFile
from bundle._transfer.open_files import OpenFiles

Opener = Callable[[Location], Tensors]


class Composite(Derived):
    def __init__(
        self,
        opener: Opener,
        location: Location,
        files: Sequence[Tensors],
        tensors: Mapping[str, Operand | Recipe],
        context: Context,
        omitted: Mapping[str, str] | None = None,
    ) -> None:
        """`opener` makes it again from `location`."""
        self._opener, self.location = opener, location
        made = {key: origin for key, origin in tensors.items() if isinstance(origin, Recipe)}
        origins = {
            key: origin.operands[0] if isinstance(origin, Recipe) else origin
            for key, origin in tensors.items()
        }
        edit = (lambda key, *_: made.get(key)) if made else None
        super().__init__(files, origins, context, edit, omitted, str(location))
        others = (other for other in self.traits.locations if other != location)
        self.traits = self.traits._replace(locations=(location, *others))

    def stored_key(self, key: str) -> str:
        return key

    def stored_keys(self, key: str) -> list[str]:
        return [key]

    def audit(self) -> Audit:
        """Also checks what the files hold besides, such as an optimizer's moments."""
        keys, problems, caveats = super().audit()
        used = {operand for recipe in self._recipes(keys) for operand in recipe.operands}
        for file in self._inputs:
            try:
                file.verify([(key, None, None) for key in file.keys() if (file, key) not in used])
            except BundleError as error:
                problems = [*problems, str(error)]
        return Audit(keys, problems, caveats)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._opener, self.location, _versions(self))


def _versions(tensors: Tensors) -> set[Any]:
    versions: Any = tensors.traits.versions
    return {version[:2] for version in versions}


def _reopen(opener: Opener, location: Location, versions: set[Any]) -> Tensors:
    if _versions(tensors := opener(location)) != versions:
        raise OverwrittenError.at(location)
    return tensors


class _Pooled(ReadFile):
    def __init__(self, files: OpenFiles, name: str) -> None:
        self._files, self._id, file = files, name, files[name]
        self.name, self.size, self.version = file.name, file.size, file.version

    def _fill(self, offset: int, buffer: memoryview) -> int:
        if (file := self._files[self._id]).version != self.version:
            raise OverwrittenError.at(self.name)
        return file._fill(offset, buffer)


def pooled(folder: Location, names: Sequence[str]) -> list[ReadFile]:
    """The files of any number of ranks, within a few descriptors."""
    files = OpenFiles(folder / names[0], (folder / names[0]).open(), folder.__truediv__)
    return [_Pooled(files, name) for name in names]
