"""A model's folder, Hugging Face's or a SavedModel, as the destination of a save."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from bundle import _formats as formats
from bundle._core.derived import Derived, stored_key
from bundle._core.errors import BundleError, OverwrittenError, UnsupportedError
from bundle._core.reporting import listed, notify, risk
from bundle._core.tensors import Context, Tensors
from bundle._formats.base import SaveOptions, SavePlan
from bundle._formats.bundle.index import BundleFiles
from bundle._formats.weight_maps import INDEX_SUFFIX, SHARD, read_json, read_weight_map, whole_name
from bundle._models import companions
from bundle._models.companions import FINGERPRINT
from bundle._models.config_edits import edited_config, is_dtype_only
from bundle._models.files import (
    ADAPTER_CONFIG,
    CONFIG,
    GRAPH,
    VARIABLES,
    WEIGHT_STEMS,
    configured_weights,
    stem_of,
)
from bundle._storage import Location, ReadFile
from bundle._storage.commit import replacing
from bundle._storage.commit.folder_swap import swapping_files
from bundle._storage.commit.leases import no_more_readable_than

Content = ReadFile | bytes | SavePlan

_ADAPTER = "adapter_model"
_OTHER_WEIGHTS = ("tf_model.h5", "flax_model.msgpack")
_SET_ASIDE = ".replaced"  # Ends the name of a config while the weights that it describes are replaced.
_RANK = re.compile(r"(?i)(?<=rank)[-_]?\d+|(?<=consolidated)\.\d+")
_COPIED_AT_ONCE = 8 << 20


def _stem_of(name: str) -> str | None:
    return "model" if whole_name(name) in _OTHER_WEIGHTS else found[0] if (found := stem_of(name)) else None


def is_model(path: Location) -> bool:
    names = path.names()
    return GRAPH in names or any(map(_stem_of, names)) or (CONFIG in names and bool(configured_weights(path)))


class Readers(NamedTuple):
    """What a model's folder needs to know of checkpoints in general."""

    open: Callable[[Location], Tensors]
    steps_among: Callable[[list[str]], list[str]]


class ModelFolder:
    def __init__(
        self, path: Location, context: Context | None, format_name: str | None, readers: Readers
    ) -> None:
        self._open = readers.open
        self._folder = path if path.name else path.folder
        self._origin, self._names = companions.origin(context), self._folder.names()
        self._home: Location | None = context.home if context and self._origin else None
        given = self._origin.names() if self._origin else []
        self._is_saved_model = GRAPH in self._names or (GRAPH in given and format_name in (None, "bundle"))
        self.format = format_name or ("bundle" if self._is_saved_model else "safetensors")
        if self._is_saved_model != (self.format == "bundle"):
            raise ValueError(
                f"{self._folder} is a model folder, whose weights cannot be in the format {self.format}"
            )
        stems = map(_stem_of, [self._home.name if self._home else "", *sorted(self._names, reverse=True)])
        is_adapter = context is not None and ADAPTER_CONFIG in context.files
        self._stem = _ADAPTER if is_adapter else next(filter(None, stems), "model")
        if self._stem == _ADAPTER and not is_adapter and context and CONFIG in context.files:
            self._stem = "model"
        if self._stem != _ADAPTER and ADAPTER_CONFIG in self._names:
            raise BundleError(
                f"{self._folder} holds an adapter, which would be loaded over a model written there"
            )
        rivals = [name for name in self._names if _stem_of(name) not in (None, self._stem)]
        rivals += readers.steps_among(self._names)
        if rivals and not self._is_saved_model:
            raise BundleError(
                f"{self._folder} holds {listed(sorted(rivals))}, which a reader could take for the new "
                "weights; write to another folder"
            )
        self._weights_name = {"bundle": VARIABLES, "safetensors": f"{self._stem}.safetensors"}.get(
            self.format, f"{WEIGHT_STEMS[self._stem]}.bin"
        )
        self.weights = self._folder / self._weights_name
        self._config_name = ADAPTER_CONFIG if self._stem == _ADAPTER else CONFIG
        self._configured = configured_weights(self._folder) if CONFIG in self._names else None
        self._spared: set[str] = set()  # Old weights that stay.
        if (GRAPH in given) != self._is_saved_model:
            self._origin = None
        names = companions.found_in(self._origin, self._is_saved_model) if self._origin else []
        # Beside an adapter's config, transformers would look for an adapter.
        names = [name for name in names if name != ADAPTER_CONFIG or self._stem == _ADAPTER]
        added = context.files if context else {}
        replaced = companions.superseded(names, added.keys() - {companions.GENERATION})
        self._brought = {n: self._origin / n for n in names if self._origin and n not in replaced} | {**added}

    def _old_weights(self, names: list[str]) -> list[str]:
        """Those that a loader could take for this model's, each index file before its shards."""
        named = self._configured and whole_name(self._configured)
        old = [name for name in names if _stem_of(name) == self._stem or whole_name(name) == named]
        return sorted(set(old) - self._spared, key=lambda name: (bool(SHARD.fullmatch(name)), name))

    def _superseded(self, place: Location) -> list[str]:
        names = (
            [] if self._is_saved_model else companions.superseded(companions.found_in(place), self._brought)
        )
        # A live model may be the backbone of the sentence-transformers model in whose folder it is saved.
        return [name for name in names if self._origin or not companions.OF_SENTENCE_MODEL.fullmatch(name)]

    def occupant(self) -> Location | None:
        """A file that the write would replace, or whose meaning it would change."""
        names = [GRAPH, *self._old_weights(self._names), *self._brought, *self._superseded(self._folder)]
        return next((self._folder / name for name in names if (self._folder / name).exists()), None)

    def fitted(self, tensors: Tensors) -> Tensors:
        return (
            companions.for_saved_model(tensors, self._origin or self._folder)
            if self._is_saved_model
            else tensors
        )

    def _other_files(self, durable: bool) -> dict[str, Content]:
        files: dict[str, Content] = {}
        for name, content in self._brought.items():
            if isinstance(content, Tensors):
                form = formats.named("torch" if name.endswith(".bin") else "safetensors")
                files[name] = form.writing().plan(content, self._folder / name, SaveOptions(durable))
            elif isinstance(content, bytes):
                files[name] = content
            elif not content.is_same_file(self._folder / name):
                files[name] = content.open()
        return files

    def write_all_but_weights(self, tensors: Tensors) -> str:
        """Fills a new folder, and returns the name that the weights would have."""
        files = self._other_files(False)
        if not self._is_saved_model:
            self._fit_config(tensors, files)
        _put(self._folder, files, False)
        return self._weights_name

    def around(self, plan: SavePlan, options: SaveOptions) -> SavePlan:
        files = self._other_files(options.durable)
        if self._stem == _ADAPTER and plan.shards > 1 and not self._is_saved_model:
            raise UnsupportedError(
                f"{self._folder} would hold an adapter in shards, which peft does not load"
            )
        if not self._is_saved_model:
            self._fit_config(plan.tensors, files)
            self._spare_unread(plan.tensors)
        home, traits = self._home, plan.tensors.traits
        # Last, so that every file which was opened above belongs to the same version as the weights.
        if (
            home
            and "*" not in home.name
            and traits.versions.isdisjoint([home.version(), (home + ".index").version()])
        ):
            raise OverwrittenError.at(home)
        if len(traits.locations) == 1:
            for only in traits.locations:
                peers = (
                    [n for n in only.folder.names() if _RANK.sub("", n) == _RANK.sub("", only.name)]
                    if _RANK.search(only.name)
                    else []
                )
                if len(peers) > 1:
                    risk(
                        f"{only} may be one rank's part of a model; "
                        f"join {listed(sorted(peers))} with `merge --concat`"
                    )
        if names := self._superseded(self._folder):
            notify(f"these go from {self._folder}, as they would alter the new model: {listed(names)}")

        def write(_: Location) -> None:
            with no_more_readable_than(
                content for content in self._brought.values() if isinstance(content, Location)
            ):
                self._write(plan, files, options.durable)

        return plan._replace(write=write)

    def _fit_config(self, tensors: Tensors, files: dict[str, Content]) -> None:
        name = self._config_name
        is_brought = name in self._brought
        if isinstance(location := self._brought.get(name, self._folder / name), bytes):
            return
        if not location.exists():
            if self._stem != _ADAPTER:
                notify(f"the input has no {CONFIG} beside it, so {self._folder} needs one before it loads")
            return
        original = read_json(file if isinstance(file := files.get(name), ReadFile) else location.open())
        if self._stem == _ADAPTER:
            config = original | {
                key: value for key, value in tensors.context.config.items() if key != "dtype"
            }
            is_renamed = any(stored_key(tensors, key) != key for key in tensors.keys())
            if is_renamed and (config.get("alpha_pattern") or config.get("rank_pattern")):
                risk(f"the patterns in {location} go by the adapter's old names; fold it, or edit them too")
        else:
            with self._described(location.folder, is_brought) as old:
                config = edited_config(original, tensors, old)
        if config != original:
            files[name] = (json.dumps(config, indent=2) + "\n").encode()

    @contextmanager
    def _described(self, folder: Location, is_brought: bool) -> Iterator[Tensors | None]:
        """The weights that the folder's config describes. A training state may lie beside a config too."""
        old, home = None, self._home
        with suppress(BundleError, OSError):
            if not (is_brought and home):
                old = self._open(folder / "") if self._old_weights(self._names) else None
            elif stem_of(home.name) or home.name == configured_weights(folder):
                old = self._open(folder / whole_name(home.name) if SHARD.fullmatch(home.name) else home)
            _ = old and old.infos(old.keys())
        try:
            yield old
        finally:
            if old:
                old.close()

    def _spare_unread(self, tensors: Tensors) -> None:
        """An edit in place removes only the weights that it has carried over."""
        old = self._old_weights(self._names)
        read = {
            whole_name(location.name)
            for location in tensors.traits.locations
            if location.name in old and location.is_same_file(self._folder / location.name)
        }
        others = [name for name in old if read and whole_name(name) != self._weights_name]
        unread = [name for name in others if whole_name(name) not in read]
        is_hidden = self.format == "torch" and any(".safetensors" in name for name in unread)
        if unread and (isinstance(tensors, Derived) or is_hidden):
            risk(
                f"{listed(unread)} in {self._folder} would keep the old weights, and so be removed; "
                "move them away"
            )
            unread = []
        self._spared = set(unread)

    def _write(self, plan: SavePlan, files: Mapping[str, Content], durable: bool) -> None:
        with swapping_files(self._folder, [*files, self._weights_name], self._outdated, durable) as place:
            changed = {name: content for name, content in files.items() if not _holds(place / name, content)}
            # In place, the weights are the commit: a missing file goes before them, and a changed one after.
            later = (
                {n: content for n, content in changed.items() if (place / n).exists()}
                if is_model(place)
                else {}
            )
            _put(place, {name: content for name, content in changed.items() if name not in later}, durable)
            gone, weights = self._superseded(place), place / self._weights_name
            with self._unloadable(place, later, gone, durable) as committed:
                plan.write(weights)
                committed()
                for name in (*self._stale(place, weights), *gone):
                    (place / name).remove()
                if durable:
                    place.storage.sync_folder(place.path)
                _put(
                    place,
                    {name: content for name, content in later.items() if name != self._config_name},
                    durable,
                )

    @contextmanager
    def _unloadable(
        self, place: Location, later: Mapping[str, Content], gone: list[str], durable: bool
    ) -> Iterator[Callable[[], None]]:
        """Removes the config while files change one by one, so that the folder never loads as a mix."""
        config, name = place / self._config_name, self._config_name
        aside, old = config + _SET_ASIDE, _bytes(config.open()) if config.exists() else None
        new, is_hidden = later.get(name, old), old is not None and bool(later or gone)
        if old and list(later) == [name] and not gone and not isinstance(new, SavePlan | None):
            with suppress(ValueError, AttributeError):
                is_hidden = not is_dtype_only(json.loads(old), json.loads(_bytes(new)))
        has_committed: list[bool] = []
        if old is not None and is_hidden:
            _put(place, {aside.name: old}, durable)
            config.remove()
        try:
            yield lambda: has_committed.append(True)
        except BaseException:
            if old is not None and is_hidden and not has_committed:
                with suppress(OSError):
                    _put(place, {name: old}, durable)
                    aside.remove()
            raise
        if new is not None and (is_hidden or name in later):
            _put(place, {name: new}, durable)
        if is_hidden or aside.name in self._names:
            aside.remove()

    def _outdated(self) -> list[str]:
        if not self._is_saved_model:
            return [*self._old_weights(self._folder.names()), *self._superseded(self._folder)]
        data = BundleFiles(self.weights).among(self.weights.folder.names())
        return [*(f"variables/{name}" for name in sorted(data)), f"{VARIABLES}.index", FINGERPRINT]

    def _stale(self, place: Location, weights: Location) -> list[str]:
        if self._is_saved_model:
            return [FINGERPRINT]
        index = weights + INDEX_SUFFIX
        live = {weights.name} if weights.exists() else {index.name, *read_weight_map(index.open()).values()}
        return [name for name in self._old_weights(place.names()) if name not in live]


def is_main_file(weights: Location, format_name: str) -> bool:
    """Whether it has a model's usual name, and a config beside it that must follow an edit in place."""
    stem, is_torch = stem_of(weights.name), weights.name.endswith(".bin")
    is_usual = stem and not stem[1] and whole_name(weights.name) == weights.name
    is_in_format = format_name == ("torch" if is_torch else "safetensors")
    return bool(is_usual and is_in_format and (weights.folder / CONFIG).exists())


def _bytes(content: ReadFile | bytes) -> bytes:
    return content if isinstance(content, bytes) else content.read(0, content.size)


def _holds(location: Location, content: Content) -> bool:
    if isinstance(content, SavePlan) or not (version := location.version()):
        return False
    size = len(content) if isinstance(content, bytes) else content.size
    return bool(version[0] == size <= 8 * _COPIED_AT_ONCE) and _bytes(location.open()) == _bytes(content)


def _put(folder: Location, files: Mapping[str, Content], durable: bool) -> None:
    for name, content in files.items():
        if isinstance(content, SavePlan):
            content.write(folder / name)
            continue
        if isinstance(content, ReadFile) and content.is_lfs_pointer():
            raise content.damaged("")
        with replacing(folder / name, durable) as file:
            if isinstance(content, bytes):
                file.write_at(0, memoryview(content))
                continue
            for at in range(0, content.size, _COPIED_AT_ONCE):
                file.write_at(at, memoryview(content.read(at, min(_COPIED_AT_ONCE, content.size - at))))
