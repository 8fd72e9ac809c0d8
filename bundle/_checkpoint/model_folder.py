"""A model's folder, Hugging Face's or a SavedModel, as the destination of a save."""

from collections.abc import Mapping

from bundle._checkpoint import companions
from bundle._checkpoint.companions import FINGERPRINT
from bundle._checkpoint.folders import ADAPTER_CONFIG, CONFIG, GRAPH, VARIABLES, WEIGHT_STEMS, stem_of
from bundle._checkpoint.run import OWN_SERIES, series_and_step
from bundle._core.errors import BundleError, UnsupportedError
from bundle._core.reporting import listed, notify
from bundle._core.tensors import Context
from bundle._formats.base import SavePlan
from bundle._formats.bundle.index import BundleFiles, bundles_among
from bundle._formats.weight_maps import INDEX_SUFFIX, SHARD, read_json, read_weight_map
from bundle._storage import Location
from bundle._storage.commit import replacing
from bundle._storage.commit.folder_swap import swapping_files

_ADAPTER = "adapter_model"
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
    stems = {found[0] for found in map(stem_of, names) if found} | {
        "model" for n in names if n in _OTHER_WEIGHTS
    }
    return next((stem for stem in WEIGHT_STEMS if stem in stems), None)


def is_model(path: Location) -> bool:
    names = path.names()
    return GRAPH in names or _stem(names) is not None


class ModelFolder:
    def __init__(self, path: Location, context: Context | None, format_name: str | None) -> None:
        self._folder = path if path.name else path.folder
        self._origin, self._changes = companions.origin(context), context.config if context else {}
        self._names = self._folder.names()
        home_name = context.home.name if context and self._origin else ""
        given = self._origin.names() if self._origin else []
        self._is_saved_model = GRAPH in self._names or (GRAPH in given and format_name in (None, "bundle"))
        self.format = format_name or ("bundle" if self._is_saved_model else "safetensors")
        if self._is_saved_model != (self.format == "bundle"):
            raise ValueError(
                f"{self._folder} is a model folder, whose weights cannot be in the format {self.format}"
            )
        self._stem = _stem([home_name]) or _stem(self._names) or "model"
        if self._stem != _ADAPTER and ADAPTER_CONFIG in self._names:
            raise BundleError(
                f"{self._folder} holds an adapter, which would be loaded over a model written there"
            )
        rivals = [name for name in self._names if (found := stem_of(name)) and found[0] != self._stem]
        rivals += [name for name in bundles_among(self._names) if series_and_step(name)[0] == OWN_SERIES]
        if rivals and not self._is_saved_model:
            raise BundleError(
                f"{self._folder} holds {listed(sorted(rivals))}, which a reader could take for the new "
                "weights; write to another folder"
            )
        self._weights_name = {
            "bundle": VARIABLES,
            "safetensors": f"{self._stem}.safetensors",
        }.get(self.format, f"{WEIGHT_STEMS[self._stem]}.bin")
        self.weights = self._folder / self._weights_name
        if (GRAPH in given) != self._is_saved_model:
            self._origin = None
        names = companions.found_in(self._origin, self._is_saved_model) if self._origin else []
        # Beside an adapter's config, transformers would look for an adapter.
        self._brought = [name for name in names if name != ADAPTER_CONFIG or self._stem == _ADAPTER]

    def occupant(self) -> Location | None:
        """A file that the write would replace, or whose meaning it would change."""
        names = [GRAPH, *(name for stem in WEIGHT_STEMS for name in _weight_files(self._names, stem))]
        names += [*self._brought, *companions.superseded(self._folder, self._brought)]
        return next((self._folder / name for name in names if (self._folder / name).exists()), None)

    def around(self, plan: SavePlan, durable: bool) -> SavePlan:
        source = self._origin or self._folder
        files: dict[str, Location | bytes] = {name: source / name for name in self._brought}
        if self._is_saved_model:
            companions.expect_to_fit_graph(plan.tensors, source)
        elif self._stem == _ADAPTER and plan.shards > 1:
            raise UnsupportedError(
                f"{self._folder} would hold an adapter in shards, which peft does not load"
            )
        elif (config := (source if CONFIG in files else self._folder) / CONFIG).exists():
            if self._changes:
                files[CONFIG] = companions.changed_config(read_json(config.open()), self._changes)
        elif self._stem != _ADAPTER:
            notify(f"the input has no {CONFIG} beside it, so {self._folder} needs one before it loads")
        if names := companions.superseded(self._folder, self._brought):
            notify(f"these go from {self._folder}, as they would alter the new model: {listed(names)}")
        return plan._replace(write=lambda _: self._write(plan, files, durable))

    def _write(self, plan: SavePlan, files: Mapping[str, Location | bytes], durable: bool) -> None:
        with swapping_files(self._folder, [*files, self._weights_name], self._outdated, durable) as place:
            files = {
                name: own
                for name, own in files.items()
                if isinstance(own, bytes) or not own.is_same_file(place / name)
            }
            # In place, the weights are the commit: a missing file goes before them, and a changed one after.
            later = (
                {name: files[name] for name in files if (place / name).exists()} if is_model(place) else {}
            )
            _put(place, {name: files[name] for name in files if name not in later}, durable)
            plan.write(weights := place / self._weights_name)
            for name in (*self._stale(place, weights), *companions.superseded(place, self._brought)):
                (place / name).remove()
            if durable:
                place.storage.sync_folder(place.path)
            _put(place, later, durable)

    def _outdated(self) -> list[str]:
        if not self._is_saved_model:
            weights = _weight_files(self._folder.names(), self._stem)
            return [*weights, *companions.superseded(self._folder, self._brought)]
        data = BundleFiles(self.weights).among(self.weights.folder.names())
        return [*(f"variables/{name}" for name in sorted(data)), f"{VARIABLES}.index", FINGERPRINT]

    def _stale(self, place: Location, weights: Location) -> list[str]:
        if self._is_saved_model:
            return [FINGERPRINT]
        index = weights + INDEX_SUFFIX
        live = {weights.name} if weights.exists() else {index.name, *read_weight_map(index.open()).values()}
        return [name for name in _weight_files(place.names(), self._stem) if name not in live]


def _put(folder: Location, files: Mapping[str, Location | bytes], durable: bool) -> None:
    for name, content in files.items():
        if isinstance(content, Location):
            source = content.open()
            if source.is_lfs_pointer():
                raise source.damaged("")
            content = source.read(0, source.size)
        with replacing(folder / name, durable) as file:
            file.write_at(0, memoryview(content))
