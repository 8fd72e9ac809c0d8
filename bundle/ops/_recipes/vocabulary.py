"""Gives several models one tokenizer, and rebuilds their rows in its order."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bundle._core import dtypes, region
from bundle._core.derived import Chunk, Derived, Operand, Recipe
from bundle._core.dtypes import Array
from bundle._core.errors import BundleError
from bundle._core.recipes import Recipes
from bundle._core.tensors import TensorInfo, Tensors, info_of
from bundle._formats.weight_maps import read_json
from bundle._models import companions
from bundle._models.agreement import tokens_in
from bundle._models.companions import GENERATION
from bundle._models.files import CONFIG
from bundle._models.model import Model
from bundle._storage import Location
from bundle.ops._recipes.document import fields_of, model_name
from bundle.ops._rounding import rounded

_TOKENIZER, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_SLAB_SIZE = 8 << 20
_NONE = -1  # In place of a row's number.


class Filler(NamedTuple):
    model: str | None  # None for zeros.
    token: str | int
    is_forced: bool


def _ids_in(folder: Location | None, name: str) -> dict[str, int]:
    tokens = tokens_in(folder, folder.names()) if folder and (folder / _TOKENIZER).exists() else {}
    if not tokens:
        raise BundleError(
            f"{name} has no {_TOKENIZER} that can be read, so its rows cannot be aligned by token"
        )
    return {token: number for number, token in sorted(tokens.items())}


def _row_count(model: Tensors) -> int:
    if (key := Model(model).embedding) is None:
        raise BundleError(f"{model.name} has no embedding of a known name, so its rows cannot be aligned")
    return model.info(key).shape[0]


def fillers_in(settings: Mapping[str, Any]) -> dict[str, Filler | None]:
    fillers: dict[str, Filler | None] = {}
    if not isinstance(tokens := settings.get("tokens", {}), Mapping):
        raise ValueError("tokenizer: tokens must be a mapping from each token to its source")
    for token, node in tokens.items():
        fields = fields_of(node or {}, ("source", "force"), where := f"tokenizer: the token {token!r}")
        source, is_forced = fields.get("source"), bool(fields.get("force"))
        if isinstance(source, Mapping) and "kind" in source:
            source_fields = fields_of(source, ("kind", "model", "token", "token_id"), where)
            if source_fields["kind"] not in ("zero", "model_token"):
                raise ValueError(
                    f"{where}: its kind must be zero or model_token, not {source_fields['kind']!r}"
                )
            model = None if source_fields["kind"] == "zero" else model_name(source_fields.get("model"), where)
            fillers[str(token)] = Filler(
                model, source_fields.get("token_id", source_fields.get("token", str(token))), is_forced
            )
        else:
            fillers[str(token)] = Filler(model_name(source, where), str(token), is_forced) if source else None
    return fillers


class Vocabulary:
    def __init__(
        self,
        settings: Mapping[str, Any],
        models: Mapping[str, Tensors],
        merged: list[str],
        base: str | None,
        folder_of: Callable[[str], Location | None],
    ) -> None:
        """`models` are those that are `merged`, and any that only fill a token's row."""
        self._models, self._merged, self._base, self._fillers = models, merged, base, fillers_in(settings)
        source = model_name(settings.get("source", "union"), "tokenizer: source")
        if source == "base" and base is None:
            raise ValueError("the tokenizer's source is base, but the recipe has no base_model")
        owner = (base or merged[0]) if source in ("base", "union") else source
        self._ids = {
            name: {token: at for token, at in _ids_in(folder_of(name), name).items() if at < rows}
            for name, rows in ((name, _row_count(model)) for name, model in models.items())
        }
        self._tokens = _ids_in(folder := folder_of(owner), owner)
        assert folder is not None
        others = {token: name for name in merged[::-1] if source == "union" for token in self._ids[name]}
        order = [token for name in merged if source == "union" for token in self._ids[name]]
        start = max(self._tokens.values()) + 1
        added = [token for token in dict.fromkeys([*order, *self._fillers]) if token not in self._tokens]
        self._tokens |= {token: at for at, token in enumerate(added, start)}
        if type(step := settings.get("pad_to_multiple_of", 1)) is not int or step < 1:
            raise ValueError(f"pad_to_multiple_of must be a positive whole number, not {step!r}")
        self._used, self.size = start + len(added), -(-(start + len(added)) // step) * step
        self.files = companions.tokenizer_files(folder) | (
            {GENERATION: folder / GENERATION} if (folder / GENERATION).exists() else {}
        )
        config = read_json((folder / CONFIG).open()) if (folder / CONFIG).exists() else {}
        self.token_ids = {name: value for name, value in config.items() if name.endswith("_token_id")}
        if added:
            homes = {name: folder_of(name) for name in {others[token] for token in added if token in others}}
            self._add_tokens(folder, added, [home for home in homes.values() if home])

    def _add_tokens(self, folder: Location, added: list[str], homes: list[Location]) -> None:
        """A token that another tokenizer had added keeps its settings, such as being special."""
        known = {
            entry["content"]: entry
            for home in homes
            for entry in read_json((home / _TOKENIZER).open())["added_tokens"]
        }
        plain = {
            "single_word": False,
            "lstrip": False,
            "rstrip": False,
            "normalized": False,
            "special": False,
        }
        entries = [known.get(token, plain) | {"id": self._tokens[token], "content": token} for token in added]
        tokenizer = read_json((folder / _TOKENIZER).open())
        tokenizer["added_tokens"] = [*(tokenizer.get("added_tokens") or ()), *entries]
        changed = {_TOKENIZER: tokenizer}
        if _SETTINGS in self.files and "added_tokens_decoder" in (
            settings := read_json((folder / _SETTINGS).open())
        ):
            settings["added_tokens_decoder"] |= {
                str(entry["id"]): {k: v for k, v in entry.items() if k != "id"} for entry in entries
            }
            changed[_SETTINGS] = settings
        self.files.pop("added_tokens.json", None)
        self.files |= {
            name: json.dumps(content, ensure_ascii=False).encode() for name, content in changed.items()
        }

    def aligned(self, name: str) -> Tensors:
        model, sources = self._models[name], self._sources(name)
        rows, recipes, described = _row_count(model), Recipes(), Model(model)
        is_unchanged = list(sources) == [name] and np.array_equal(sources[name][0], np.arange(rows))
        if not is_unchanged:
            for key in model.keys():
                info = model.info(key)
                if info.shape[:1] == (rows,) and described.has_token_rows(key):
                    terms = [
                        ((self._models[other], key), *rows_and_shares)
                        for other, rows_and_shares in sources.items()
                        if key in self._models[other]
                    ]
                    info = info_of(dtypes.BY_NAME[info.dtype_name], (self.size, *info.shape[1:]))
                    recipes[key] = Recipe(
                        info, (), _Gather(info, terms, self._used), [term[0] for term in terms]
                    )
        return (
            Derived.of(model, recipes, [self._models[other] for other in sources if other != name])
            if recipes
            else model
        )

    def _sources(self, name: str) -> dict[str, tuple[Array, Array]]:
        """For each model that fills any of this one's rows: which of its own rows, and with what weight."""
        rows = {other: np.full(self.size, _NONE, np.int32) for other in self._models}
        for token, at in self._tokens.items():
            filler, is_own = self._fillers.get(token), token in self._ids[name]
            if filler and (filler.is_forced or not is_own):
                if filler.model is not None:
                    rows[filler.model][at] = self._row_of(filler)
                continue
            holders = [name] if is_own else [other for other in self._merged if token in self._ids[other]]
            for other in [self._base] if self._base in holders else holders:
                rows[other][at] = self._ids[other][token]
        shares = 1 / np.maximum(sum(numbers >= 0 for numbers in rows.values()), 1).astype(np.float32)
        return {other: (numbers, shares) for other, numbers in rows.items() if numbers.max() >= 0}

    def _row_of(self, filler: Filler) -> int:
        ids = self._ids[str(filler.model)]
        row = filler.token if isinstance(filler.token, int) else ids.get(filler.token, _NONE)
        if not 0 <= row < _row_count(self._models[str(filler.model)]):
            raise ValueError(f"tokenizer: {filler.model} has no token {filler.token!r}")
        return row


@dataclass(eq=False)
class _Gather:
    info: TensorInfo
    terms: list[tuple[Operand, Array, Array]]
    used: int  # Rows. Each of the rest is the mean of these.

    @property
    def _height(self) -> int:
        return max(1, _SLAB_SIZE * self.info.shape[0] // (4 * region.volume(region.whole(self.info.shape))))

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Array]:
        number, slab = -1, np.empty(0)
        for box, _, _ in chunks:
            result, (first, stop) = np.empty(region.shape_of(box), self.info.dtype), box[0]
            for wanted in range(first // self._height, -(-stop // self._height)):
                if wanted != number:
                    number, slab = wanted, self._padded(wanted * self._height)
                place = (
                    (number * self._height, number * self._height + len(slab)),
                    *region.whole(slab.shape[1:]),
                )
                if common := region.intersect(box, place):
                    result[region.index(common, box)] = slab[region.index(common, place)]
            yield result

    def _padded(self, start: int) -> Array:
        slab = self._slab(start)
        if start + len(slab) > self.used:
            sums = (self._slab(at).sum(axis=0, dtype=np.float64) for at in range(0, self.used, self._height))
            slab[max(0, self.used - start) :] = sum(sums) / self.used
        return rounded(slab, dtypes.BY_NAME[self.info.dtype_name]) if slab.dtype != self.info.dtype else slab

    def _slab(self, start: int) -> Array:
        """The source is read in slabs too, and only in those that hold a row that is wanted."""
        height, shape = self._height, self.info.shape
        slab = np.zeros((min(height, shape[0] - start), *shape[1:]), f"f{max(4, self.info.dtype.itemsize)}")
        for (tensors, key), rows, shares in self.terms:
            wanted, weights = rows[start : start + height], shares[start : start + height]
            for part in np.unique(wanted[wanted >= 0] // height):
                places = np.flatnonzero(wanted // height == part)
                low, high = int(wanted[places].min()), int(wanted[places].max()) + 1
                (values,) = tensors.read([(key, ((low, high), *region.whole(shape[1:])), None)])
                slab[places] += values[wanted[places] - low] * weights[places].reshape(
                    -1, *[1] * (len(shape) - 1)
                )
        return slab
