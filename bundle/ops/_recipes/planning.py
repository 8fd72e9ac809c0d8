"""Works out, for each tensor of a recipe's result, its sources and its parameters."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from bundle._core import dtypes
from bundle._core.derived import Derived, Operand
from bundle._core.errors import BundleError
from bundle._core.reporting import listed, unknown
from bundle._core.source import Source
from bundle._core.tensors import Context, Tensors
from bundle._models import chat_templates, companions
from bundle._models.agreement import disagreements, tokenizer_risks
from bundle._models.layers import Layout, is_leading
from bundle._models.model import Model, align
from bundle._models.model_types import asks_for_tying
from bundle._models.names import EMBEDDING, HEAD, is_recomputed
from bundle._state.remap import rekeyed
from bundle._storage import Location, Options, resolve
from bundle.ops._cast import converted, kept_in_float32
from bundle.ops._hub import place_of
from bundle.ops._merging import methods
from bundle.ops._merging.blending import blended
from bundle.ops._merging.combine import Choice, Merging
from bundle.ops._merging.methods import METHODS
from bundle.ops._recipes.document import Document, Member, Slice, matches, parse, resolved, with_one_name_each
from bundle.ops._recipes.models import identity_of, open_model
from bundle.ops._recipes.vocabulary import Vocabulary, fillers_in
from bundle.ops._yaml import read_yaml

RECIPE_FILE = "mergekit_config.yml"
# A recipe decides these for itself, so its models may differ in them.
_DECIDED = re.compile("layer|block|vocab_size|tie_word_embeddings")


class Entry(NamedTuple):
    """One tensor of the result."""

    key: str
    sources: list[str]  # Its key in each of the slice's members.
    place: float  # The fraction of the way through the slice.


class Planned(NamedTuple):
    key: str
    sources: Sequence[tuple[str, int | None, Mapping[str, Any]]]  # Each one's model, layer and parameters.
    shared: Mapping[str, Any]


def recipe(
    recipe: str | os.PathLike[str] | Mapping[str, Any], *, seed: int = 0, storage_options: Options = None
) -> Source:
    """Run a mergekit recipe, given as a YAML file or as a mapping."""
    return Source(Plan(recipe, seed, None, storage_options).result)


class Plan:
    def __init__(
        self,
        given: str | os.PathLike[str] | Mapping[str, Any],
        seed: int,
        dtype: str | None,
        storage_options: Options,
    ) -> None:
        """`dtype` takes the place of the recipe's `out_dtype`."""
        if isinstance(given, Mapping):
            node, name, self._folder = given, "the recipe", ""
            text = json.dumps(given, indent=2, default=os.fspath).encode() + b"\n"  # JSON is YAML.
        else:
            (node, text), name = read_yaml(given, storage_options), os.fspath(given)
            self._folder = os.path.dirname(name)
        document = with_one_name_each(parse(node, name), partial(identity_of, folder=self._folder))
        self._document: Document = document._replace(out_dtype=dtype or document.out_dtype)
        self._seed, self._options, self._method = seed, storage_options, METHODS[document.method]
        self._files: dict[str, Any] = {RECIPE_FILE: text}
        self._changes: dict[str, Any] = {}
        self.planned: list[Planned] = []
        self._merged = list(
            dict.fromkeys(member.model for layer_slice in document.slices() for member in layer_slice.members)
        )
        fillers = [
            filler.model
            for filler in fillers_in(document.tokenizer or {}).values()
            if filler and filler.model
        ]
        with ExitStack() as closing:
            self._models = {
                name: closing.enter_context(open_model(name, self._folder, storage_options))
                for name in dict.fromkeys([*filter(None, [document.base]), *self._merged, *fillers])
            }
            self.result = self._made()
            closing.pop_all()

    def _made(self) -> Tensors:
        opened, document = list(self._models.values()), self._document
        reference = opened[0]
        self._spell_alike()
        risks = self._fit_tokenizer() + self._config_risks()
        if document.dtype in ("float16", "bfloat16"):
            self._models = {
                name: converted(tensors, dtypes.BY_NAME[document.dtype])
                for name, tensors in self._models.items()
            }
        target = document.out_dtype or document.dtype
        self._precise = kept_in_float32(reference, dtypes.BY_NAME[target]) if target else frozenset()
        self._changes |= {"dtype": target} if target and dtypes.BY_NAME[target].itemsize > 1 else {}
        self._layouts = {name: Model(tensors).layout for name, tensors in self._models.items()}
        entries = self._entries(
            self._models[self._merged[0] if document.base not in self._merged else str(document.base)].keys()
        )
        self._expect_filters_to_match([entry for _, slice_entries in entries for entry in slice_entries])
        parts = [self._merge(layer_slice, its) for layer_slice, its in entries if its]
        origins: dict[str, Operand] = {key: (part, key) for part in parts for key in part.keys()}
        self._describe(parts[0].context.files, origins)
        changes = {**reference.context.config, **self._changes}
        files = {**reference.context.files, **self._files}
        context = Context(
            kind=reference.context.kind, home=reference.context.home, config=changes, files=files
        )
        return Derived([*opened, *parts], origins, context, omitted=None, name=reference.name, risks=risks)

    def _describe(self, of_modules: Mapping[str, Any], origins: Mapping[str, Operand]) -> None:
        self._files |= {name: content for name, content in of_modules.items() if isinstance(content, Tensors)}
        if self._head in origins and self._is_untied:
            self._changes["tie_word_embeddings"] = False

    def _spell_alike(self) -> None:
        """Gives every model the first one's names, and a head if any of them has one of its own."""
        models = {name: Model(tensors) for name, tensors in self._models.items()}
        reference = next(iter(models.values()))
        spelt = {name: align(model.tensors.keys(), reference) for name, model in models.items()}
        keys = {
            name: {spelt[name].get(key, key): key for key in model.tensors.keys()}
            for name, model in models.items()
        }
        heads = {
            name: spelt[name].get(model.head, model.head) for name, model in models.items() if model.head
        }
        untied = [head for name, head in heads.items() if not models[name].is_spare_head(models[name].head)]
        self._head = next(iter(untied), None)
        self._is_untied = bool(untied) and (
            len(untied) < len(models) or bool(asks_for_tying(reference.config))
        )
        for name, stored_keys in keys.items():
            if name in heads and not self._head:
                del stored_keys[heads[name]]
            elif self._head and name not in heads and (embedding := models[name].embedding):
                stored_keys[self._head] = embedding
            for key in [
                key for key in stored_keys if is_recomputed(key, self._models[name].info(stored_keys[key]))
            ]:
                if not all(key in other for other in keys.values()):
                    del stored_keys[key]
        self._models = {
            name: rekeyed(model, keys[name], replace(model.context, tree=None))
            for name, model in self._models.items()
        }

    def _folder_of(self, name: str) -> Location | None:
        if name not in self._models:
            return resolve(place_of(name.partition("+")[0], self._folder, with_weights=False), self._options)
        context = self._models[name].context
        tokenizer = context.files.get("tokenizer.json")  # An adapter's.
        return tokenizer.folder if isinstance(tokenizer, Location) else companions.origin(context)

    def _fit_tokenizer(self) -> list[str]:
        """Returns the risks of merging rows by position, if the recipe does."""
        document, risks = self._document, []
        folders = [folder for folder in map(self._folder_of, self._merged) if folder]
        if document.tokenizer is not None:
            vocabulary = Vocabulary(
                document.tokenizer, self._models, self._merged, document.base, self._folder_of
            )
            self._models = {name: vocabulary.aligned(name) for name in self._models}
            self._files |= vocabulary.files
            self._changes |= vocabulary.token_ids
        else:
            ends = (
                layer_slice for slices in document.modules.values() for layer_slice in (slices[0], slices[-1])
            )
            names = [*self._models][:1] + [
                member.model for layer_slice in ends for member in layer_slice.members
            ]
            risks = tokenizer_risks([self._models[name] for name in dict.fromkeys(names)])
        if document.chat_template and (text := chat_templates.chat_template(document.chat_template, folders)):
            if document.tokenizer is None and (folder := self._folder_of(next(iter(self._models)))):
                self._files |= companions.tokenizer_files(folder)
            self._files = {
                name: content for name, content in self._files.items() if "chat_template" not in name
            }
            self._files[chat_templates.FILE] = text.encode()
        return risks

    def _config_risks(self) -> list[str]:
        base = self._document.base
        found = disagreements([self._models[name] for name in self._merged if name != base])
        if base:
            return [difference.description for difference in found if difference.is_in_labels]
        return [
            f"{difference.description}; base_model says whose to take"
            for difference in found
            if not _DECIDED.search(difference.field)
        ]

    def _entries(self, keys: list[str]) -> list[tuple[Slice, list[Entry]]]:
        layout, modules = (
            Layout(keys, Model(next(iter(self._models.values()))).config),
            self._document.modules,
        )
        towers: dict[tuple[str | None, str | None], list[str]] = defaultdict(list)
        for key in keys:
            module = None if None in modules else layout.module_of(key, list(map(str, modules)))
            towers[module, layout.layers[key].stack if key in layout.layers else None].append(key)
        if idle := [name for name in modules if not any(module == name for module, _ in towers)]:
            raise ValueError(
                f"the module {idle[0]!r} holds no tensor; the model's towers are {listed([*layout.stacks])}"
            )
        found: dict[int, tuple[Slice, list[Entry]]] = {
            id(layer_slice): (layer_slice, []) for layer_slice in self._document.slices()
        }
        for name, slices in modules.items():
            stacks = [stack for module, stack in towers if module == name and stack]
            if slices[0].members[0].layers is not None and len(stacks) != 1:
                raise ValueError(
                    f"{slices[0].label}: slices need one stack of layers, but there are {len(stacks)}"
                    + (f": {listed(stacks)}; give each its slices under `modules`" if stacks else "")
                )
            for key in towers.get((name, None), ()):
                if (is_first := is_leading(key)) is None and _differ(slices[0], slices[-1]):
                    raise ValueError(
                        f"cannot tell whether {key!r} comes before the layers or after them, "
                        "so the first and the last slice must merge it alike"
                    )
                layer_slice = slices[0 if is_first else -1]
                found[id(layer_slice)][1].append(Entry(key, [key] * len(layer_slice.members), 0))
            for stack in stacks:
                for layer_slice, entry in self._stacked(stack, slices):
                    found[id(layer_slice)][1].append(entry)
        return list(found.values())

    def _stacked(self, stack: str, slices: list[Slice]) -> Iterator[tuple[Slice, Entry]]:
        start = 0
        for layer_slice in slices:
            layouts = [self._layouts[member.model] for member in layer_slice.members]
            ranges = [
                range(its.stacks.get(stack, 0)) if m.layers is None else m.layers
                for m, its in zip(layer_slice.members, layouts, strict=True)
            ]
            for member, layout, span in zip(layer_slice.members, layouts, ranges, strict=True):
                if span.stop > (count := layout.stacks.get(stack, 0)) or len(span) != len(ranges[0]):
                    raise ValueError(
                        f"{layer_slice.label}: {member.model} has {count} layers in {stack!r}, "
                        f"not {span.stop if span.stop > count else len(ranges[0])}"
                    )
            for step, numbers in enumerate(zip(*ranges, strict=True)):
                held = (
                    layer
                    for its, n in zip(layouts, numbers, strict=True)
                    for layer in its.layers.values()
                    if layer[:2] == (stack, n)
                )
                for layer in {layer.rest: layer for layer in held}.values():
                    place = step / (len(ranges[0]) - 1) if len(ranges[0]) > 1 else 1
                    yield layer_slice, Entry(layer.key(start + step), list(map(layer.key, numbers)), place)
            start += len(ranges[0])

    def _expect_filters_to_match(self, entries: list[Entry]) -> None:
        names = {name for entry in entries for name in (entry.key, *entry.sources)}
        levels = [
            level
            for layer_slice in self._document.slices()
            for level in (*layer_slice.levels, *(m.parameters for m in layer_slice.members))
        ]
        used = (*self._method.each, *self._method.shared)
        for text in dict.fromkeys(
            rule.filter for level in levels for name in used for rule in level.get(name, ())
        ):
            if not any(matches(text, name) for name in names):
                segments = [name.split(".") for name in names]
                width = text.strip(".").count(".") + 1
                known = sorted(
                    {".".join(path[at : at + width]) for path in segments for at in range(len(path))}
                )
                raise ValueError(
                    f"a filter matches nothing: {unknown('tensor whose name holds', text, known)}; "
                    "correct it, or remove it if it is for another kind of model"
                )

    def _merge(self, layer_slice: Slice, entries: list[Entry]) -> Derived:
        names = [member.model for member in layer_slice.members]
        if len(set(names)) < len(names):
            raise ValueError(f"{layer_slice.label}: it names a model twice")
        has_base = layer_slice.base in names and self._method.base != "member"
        if layer_slice.base and not has_base and self._method.base != "member":
            raise ValueError(f"{layer_slice.label}: its sources must include the base, {layer_slice.base}")
        order = sorted(range(len(names)), key=lambda at: not (has_base and names[at] == layer_slice.base))
        views = []
        for at in order:
            model = self._models[names[at]]
            if lacking := [entry.sources[at] for entry in entries if entry.sources[at] not in model]:
                raise BundleError(f"{layer_slice.label}: {names[at]} lacks {listed(lacking)}")
            views.append(rekeyed(model, {entry.key: entry.sources[at] for entry in entries}, model.context))
        for entry in entries:
            shapes = {names[at]: view.info(entry.key).shape for at, view in zip(order, views, strict=True)}
            if len(set(shapes.values())) > 1 and (
                EMBEDDING.fullmatch(entry.key) or HEAD.fullmatch(entry.key)
            ):
                raise BundleError(
                    f"{layer_slice.label}: {entry.key!r} has the shapes {shapes}; "
                    "add `tokenizer_source: union` to align them"
                )
        choices = {entry.key: self._choice(layer_slice, entry, order, has_base, views) for entry in entries}
        merging = partial(Merging, self._document.method, choices, next(iter(choices.values())), self._seed)
        return blended(views, merging, "combined", True, has_base, compares_files=False)

    def _choice(
        self, layer_slice: Slice, entry: Entry, order: list[int], has_base: bool, views: list[Derived]
    ) -> Choice:
        def settings(member: Member, key: str) -> dict[str, Any]:
            levels = [member.parameters, *layer_slice.levels]
            return {
                name: resolved(name, usual, levels, key, entry.place)
                for name, usual in self._method.each.items()
            }

        each = [settings(layer_slice.members[at], entry.sources[at]) for at in order[has_base:]]
        shared = {
            name: resolved(name, usual, layer_slice.levels, entry.key, entry.place)
            for name, usual in self._method.shared.items()
        }
        try:
            methods.check(self._document.method, has_base, each, shared)
        except ValueError as error:
            raise ValueError(f"{layer_slice.label}: for {entry.key!r}, {error}") from None
        stored = {view.info(entry.key).dtype_name for view in views}
        promoted = next(iter(stored)) if len(stored) == 1 else "float64" if "float64" in stored else "float32"
        target = self._document.out_dtype or self._document.dtype
        sources = [
            (
                layer_slice.members[at].model,
                getattr(
                    self._layouts[layer_slice.members[at].model].layers.get(entry.sources[at]), "number", None
                ),
                its,
            )
            for at, its in zip(order, ([{}] if has_base else []) + each, strict=True)
        ]
        self.planned.append(Planned(entry.key, sources, shared))
        return Choice(each, shared, promoted if not target or entry.key in self._precise else target)


def _differ(first: Slice, last: Slice) -> bool:
    """Whether two slices would merge a tensor that is in no layer differently."""
    sides = [
        ([(m.model, m.parameters) for m in side.members], side.base, side.levels) for side in (first, last)
    ]
    return sides[0] != sides[1]
