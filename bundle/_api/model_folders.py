"""A model's folder, Hugging Face's or a SavedModel: the weights, and the files that go with them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from bundle._api.folders import WEIGHT_STEMS
from bundle._bundle.index import BundleFiles
from bundle._core.errors import BundleError
from bundle._core.reporting import notify
from bundle._core.tensors import Context
from bundle._storage import Location
from bundle._storage.switching import switching
from bundle._storage.writing import replacing
from bundle._transfer.formats import SavePlan
from bundle._transfer.weight_maps import INDEX_SUFFIX, SHARD, read_json, read_weight_map

CONFIG, ADAPTER_CONFIG, _GRAPH = "config.json", "adapter_config.json", "saved_model.pb"
_FINGERPRINT = "fingerprint.pb"  # A hash of the old weights.
_DTYPE_FIELDS = ("dtype", "torch_dtype")
_COMPANION_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".codes", ".py")
_TRAINERS_OWN = ("trainer_state.json", "all_results.json", "train_results.json", "eval_results.json")
_OTHER_WEIGHTS = ("tf_model.h5", "flax_model.msgpack")


def _weight_files(names: list[str], stem: str) -> list[str]:
    """Those that a loader would take for this model's, each index file before its shards."""
    singles = (
        f"{stem}.safetensors",
        f"{WEIGHT_STEMS[stem]}.bin",
        *(_OTHER_WEIGHTS if stem == "model" else ()),
    )
    shards = [m[0] for m in map(SHARD.fullmatch, names) if m and m["stem"] + m["suffix"] in singles]
    return [name for name in sorted(names) if name.removesuffix(INDEX_SUFFIX) in singles] + shards


def _stem(names: list[str]) -> str | None:
    return next((stem for stem in WEIGHT_STEMS if _weight_files(names, stem)), None)


def is_model(path: Location) -> bool:
    names = path.names()
    return _GRAPH in names or _stem(names) is not None


def origin(context: Context | None) -> Location | None:
    """The model folder that the tensors came from."""
    home: Location | None = context.home if context else None
    if home is None:
        return None
    if (home.name, home.folder.name) == ("variables", "variables") and (home.folder.folder / _GRAPH).exists():
        return home.folder.folder
    return home.folder if any((home.folder / name).exists() for name in (CONFIG, ADAPTER_CONFIG)) else None


class ModelFolder:
    def __init__(self, path: Location, context: Context | None, format_name: str | None) -> None:
        self._folder = path if path.name else path.folder
        self._origin, self._changes = origin(context), context.config if context else {}
        self._names = self._folder.names()
        home_name = context.home.name if context and self._origin else ""
        given = self._origin.names() if self._origin else []
        self._is_saved_model = _GRAPH in self._names or (_GRAPH in given and format_name in (None, "bundle"))
        self.format = format_name or ("bundle" if self._is_saved_model else "safetensors")
        if self._is_saved_model != (self.format == "bundle"):
            raise ValueError(
                f"{self._folder} is a model folder, whose weights cannot be in the format {self.format}"
            )
        self._stem = _stem([home_name]) or _stem(self._names) or "model"
        if self._stem != "adapter_model" and ADAPTER_CONFIG in self._names:
            raise BundleError(
                f"{self._folder} holds an adapter, which would be loaded over a model written there"
            )
        self._weights_name = {
            "bundle": "variables/variables",
            "safetensors": f"{self._stem}.safetensors",
        }.get(self.format, f"{WEIGHT_STEMS[self._stem]}.bin")
        self.weights = self._folder / self._weights_name
        if (_GRAPH in given) != self._is_saved_model:
            self._origin = None

    def has_model(self) -> bool:
        return _GRAPH in self._names or bool(_weight_files(self._names, self._stem))

    def around(self, plan: SavePlan, durable: bool) -> SavePlan:
        files: dict[str, Location | bytes] = dict(self._companions())
        if not self._is_saved_model:
            config = files.get(CONFIG) or self._folder / CONFIG
            if isinstance(config, Location) and config.exists():
                if self._changes:
                    files[CONFIG] = _changed(read_json(config.open()), self._changes)
            elif self._stem != "adapter_model":
                notify(f"the input has no {CONFIG} beside it, so {self._folder} needs one before it loads")
        return plan._replace(write=lambda _: self._write(plan, files, durable))

    def _write(self, plan: SavePlan, files: Mapping[str, Location | bytes], durable: bool) -> None:
        names = [*files, self._weights_name]
        with switching(self._folder, names, self._old_weights, durable) as place:
            files = {
                name: own
                for name, own in files.items()
                if isinstance(own, bytes) or not own.is_same_file(place / name)
            }
            # In place, the weights are the commit: a missing file goes before them, and a changed one after.
            later = {name: files[name] for name in files if self.has_model() and (place / name).exists()}
            _put(place, {name: files[name] for name in files if name not in later}, durable)
            plan.write(weights := place / self._weights_name)
            for name in self._stale(place, weights):
                (place / name).remove()
            if durable:
                place.storage.sync_folder(place.path)
            _put(place, later, durable)

    def _old_weights(self) -> list[str]:
        if not self._is_saved_model:
            return _weight_files(self._folder.names(), self._stem)
        data = BundleFiles(self.weights).among(self.weights.folder.names())
        return [*(f"variables/{name}" for name in (*sorted(data), "variables.index")), _FINGERPRINT]

    def _stale(self, place: Location, weights: Location) -> list[str]:
        if self._is_saved_model:
            return [_FINGERPRINT]
        index = weights + INDEX_SUFFIX
        live = {weights.name} if weights.exists() else {index.name, *read_weight_map(index.open()).values()}
        return [name for name in _weight_files(place.names(), self._stem) if name not in live]

    def _companions(self) -> Iterator[tuple[str, Location]]:
        source = self._origin
        if source is None:
            return
        if self._is_saved_model:
            names = [name for name in source.names() if name.endswith(".pb") and name != _FINGERPRINT]
            folders = ["assets", "assets.extra"]
        else:
            names = [name for name in source.names() if name.endswith(_COMPANION_SUFFIXES)]
            names = [name for name in names if not (name.endswith(INDEX_SUFFIX) or name in _TRAINERS_OWN)]
            if self._stem != "adapter_model":  # Beside that, transformers would look for an adapter.
                names = [name for name in names if name != ADAPTER_CONFIG]
            folders = ["additional_chat_templates"]
        names += [f"{folder}/{name}" for folder in folders for name in (source / folder).names()]
        yield from ((name, source / name) for name in names if (source / name).exists())


def _changed(config: dict[str, Any], changes: Mapping[str, Any]) -> bytes:
    config |= {name: value for name, value in changes.items() if name != "dtype"}
    if dtype := changes.get("dtype"):
        # A composite model's parts each have a config.
        parts = [part for name, part in config.items() if name.endswith("_config") and isinstance(part, dict)]
        for section in (config, *parts):
            section.update({field: dtype for field in _DTYPE_FIELDS if field in section})
        if config.keys().isdisjoint(_DTYPE_FIELDS):
            config.update(dict.fromkeys(_DTYPE_FIELDS, dtype))
    return (json.dumps(config, indent=2) + "\n").encode()


def _put(folder: Location, files: Mapping[str, Location | bytes], durable: bool) -> None:
    for name, content in files.items():
        if isinstance(content, Location):
            source = content.open()
            if source.is_lfs_pointer():
                raise source.damaged("")
            content = source.read(0, source.size)
        with replacing(folder / name, durable) as file:
            file.write_at(0, memoryview(content))
