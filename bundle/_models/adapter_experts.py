"""Finds the weights of a mixture of experts that an adapter's stacked factors change.

peft sees all of a layer's experts as one parameter. A file may hold that, or each expert's own matrices.
"""

import re
from collections.abc import Callable, Iterator, Mapping

from bundle._core.errors import BundleError, UnsupportedError
from bundle._core.tensors import TensorInfo
from bundle._models.adapters import USE_PEFT, Factors, LoraAdapter
from bundle._models.model import Model

# The names of an expert's own matrices, in the order in which each parameter stacks their rows.
_APART: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("down_proj",), ("w2",)],
    "up_proj": [("up_proj",)],
}


class Experts:
    def __init__(
        self, adapter: LoraAdapter, infos: Mapping[str, TensorInfo], find: Callable[[str], str]
    ) -> None:
        self._adapter, self._infos, self._find = adapter, infos, find
        self._told: set[bool] = set()
        self._square: list[str] = []
        self.transposed: dict[str, bool] = {}

    def targets(self, module: str, factors: Factors) -> Iterator[tuple[str, Factors]]:
        """Two parameters of one module have the same name in an adapter, so their shapes tell them apart."""
        owner, tensors = module.replace(".base_layer", ""), self._adapter.tensors
        product = tensors.info(factors.up).shape[0], tensors.info(factors.down).shape[1]
        for name in self._adapter.parameters_of(module):
            factors = self._adapter.of_parameter(module, name)
            keys, shape = self._stored(owner, name, factors.experts)
            if sorted(shape) != sorted(product):
                continue
            if shape[0] != shape[1]:
                self._told.add(shape != product)
            for key, expert, first_row in keys:
                self.transposed[key] = shape != product
                self._square += [key] if shape[0] == shape[1] else []
                yield key, factors._replace(expert=expert, first_row=first_row)
            return
        raise BundleError(f"the adapter's {factors.down!r} fits no experts of the base")

    def apart(self, name: str, key: str) -> list[tuple[str, int | None, int]]:
        """The base's keys, with their experts and first rows, for a fused parameter that is saved whole."""
        (owner, _, parameter), shape = name.rpartition("."), self._adapter.tensors.info(key).shape
        places, one = self._stored(owner, parameter, shape[0]) if len(shape) == 3 else ([], ())
        return places if one == shape[1:] else []

    def _stored(
        self, owner: str, name: str, count: int
    ) -> tuple[list[tuple[str, int | None, int]], tuple[int, ...]]:
        """Each key, with its expert and its first row; and the shape of one expert's part of the whole."""
        if (info := self._infos.get(key := self._find(f"{owner}.{name}"))) and info.shape[:-2] == (count,):
            return [(key, None, 0)], info.shape[1:]
        for names in _APART.get(name, ()):
            keys: list[list[str]] = [
                [self._find(f"{owner}.{expert}.{matrix}.weight") for matrix in names]
                for expert in range(count + 1)
            ]
            if (
                all(key in self._infos for matrices in keys[:-1] for key in matrices)
                and keys[-1][0] not in self._infos
            ):
                rows, columns = self._infos[keys[0][0]].shape
                places: list[tuple[str, int | None, int]] = [
                    (key, expert, at * rows)
                    for expert, matrices in enumerate(keys[:-1])
                    for at, key in enumerate(matrices)
                ]
                return places, (rows * len(names), columns)
        return [], ()

    def orientations(self, model: Model) -> dict[str, bool]:
        """Whether each weight takes the transposed product. peft has changed its mind about that."""
        version = tuple(map(int, re.findall(r"\d+", str(self._adapter.config.get("peft_version")))[:2]))
        told = self._told or (
            {True}
            if model.has_transposed_experts
            else {False}
            if model.type and version >= (0, 20)
            else set()
        )
        if self._square and len(told) != 1:
            raise UnsupportedError(
                f"{self._square[0]!r} is square, so the orientation of its update is unknown; {USE_PEFT}"
            )
        return self.transposed | dict.fromkeys(self._square, True in told)
