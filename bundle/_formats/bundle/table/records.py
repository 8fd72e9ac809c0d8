"""A table's records, in columns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from bundle._core import ragged
from bundle._core.dtypes import Array
from bundle._core.ragged import Ragged


class Records(NamedTuple):
    keys: Ragged
    values: Ragged

    @classmethod
    def of(cls, records: Mapping[bytes, bytes]) -> Self:
        return cls(Ragged.of(list(records)), Ragged.of(list(records.values())))

    @classmethod
    def concatenated(cls, parts: Sequence["Records"]) -> Self:
        keys = ragged.concatenated([part.keys for part in parts])
        return cls(keys, ragged.concatenated([part.values for part in parts]))

    def as_dict(self) -> dict[bytes, bytes]:
        return dict(zip(self.keys.tolist(), self.values.tolist(), strict=True))

    def rows(self, picked: Array | slice) -> "Records":
        return Records(self.keys[picked], self.values[picked])

    def sorted(self) -> "Records":
        return self.rows(self.keys.sortable().argsort(kind="stable"))
