"""From a source back to state: new objects, or a caller's template."""

from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any

from bundle._core.errors import BundleError, UnsupportedTypeError
from bundle._core.reporting import bullets, notify
from bundle._core.source import Source
from bundle._frameworks import FRAMEWORKS, adapter_for, convert, is_installed
from bundle._state import tree as trees
from bundle._state.flatten import where
from bundle._state.record import ATTRIBUTES, OBJECT_GRAPH_KEY, VARIABLE
from bundle._state.tree import DROP, MAX_DEPTH, PLAIN, Leaf, Path

_SAVE_COUNTER = "save_counter" + ATTRIBUTES + VARIABLE  # tf.train.Checkpoint adds it unasked.


class MismatchError(BundleError, ValueError):
    """The template does not fit the checkpoint."""


def restore(source: Source, framework: str | None, into: Any, strict: bool) -> Any:
    if framework is not None:
        if framework not in FRAMEWORKS:
            raise ValueError(f"framework must be one of {', '.join(FRAMEWORKS)}, not {framework!r}")
        if into is not None:
            raise ValueError(
                "give framework or into, not both: a template's tensors keep their own framework"
            )
        if not is_installed(framework):
            raise ModuleNotFoundError(f"framework={framework!r} needs {framework}, which is not installed")
    if omitted := source._context.omitted:
        notify(
            bullets(
                f"{source._name} holds values that cannot be read:", [f"{p}: {d}" for p, d in omitted.items()]
            )
        )
    return _build(source, framework) if into is None else _Filler(source, strict).fill(into)


def _build(source: Source, framework: str | None) -> Any:
    context = source._context
    if context.tree is None:
        arrays, kind = source._read_all(source._tensor_keys()), framework or context.kind
        return arrays if kind == "numpy" else {key: convert(array, kind) for key, array in arrays.items()}
    arrays = source._read_all(list({leaf.key: None for leaf in trees.leaves(context.tree.root)}))

    def tensor(leaf: Leaf) -> Any:
        keeps_kind = framework in (None, leaf.kind.partition(":")[0]) or leaf.kind == "numpy:python"
        return convert(arrays[leaf.key], leaf.kind if keeps_kind else str(framework))

    return trees.map_leaves(context.tree.root, tensor)


class _Filler:
    """Compares, then verifies, and only then changes the template."""

    def __init__(self, source: Source, strict: bool) -> None:
        self._source, self._strict = source, strict
        self._problems: list[str] = []
        self._targets: list[tuple[Leaf, Any]] = []

    def fill(self, template: Any) -> Any:
        _check_depth(template, 0)
        tree = self._source._context.tree
        saved = tree.root if tree else self._arranged_like(template)
        self._compare(template, saved, ())
        if self._problems:
            raise MismatchError(bullets(f"{self._source._name} does not fit the template:", self._problems))
        if not self._targets and any(adapter_for(value) for _, value in trees.terminals(template)):
            raise MismatchError(f"{self._source._name} has none of the template's tensors")
        for leaf, target in self._targets:
            adapter = adapter_for(target)
            for box in adapter.local_boxes(target) if adapter else [()]:
                self._source._verify(leaf.key, box)
        return self._apply(template, saved)

    def _arranged_like(self, template: Any) -> Any:
        """A flat checkpoint has no tree; its key "a/b" stands for the template's ["a"]["b"]."""
        unused = {key: key for key in self._source._tensor_keys() if key != OBJECT_GRAPH_KEY}
        if OBJECT_GRAPH_KEY in self._source:
            unused = {_variable_path(key): key for key in unused}

        def arrange(node: Any, path: Path) -> Any:
            if (items := trees.children(node)) is not None:
                return {
                    key: found for key, child in items if (found := arrange(child, (*path, key))) is not DROP
                }
            return Leaf(unused.pop(trees.label(path))) if trees.label(path) in unused else DROP

        saved = arrange(template, ())
        if self._strict:
            self._problems += [
                f"unexpected: {where((key,))}" for key in unused if unused[key] != _SAVE_COUNTER
            ]
        return {} if saved is DROP else saved

    def _compare(self, template: Any, saved: Any, path: Path) -> None:
        if _takes_whole(template, saved):
            return
        wanted, stored = trees.children(template), trees.children(saved)
        if wanted is not None and stored is not None:
            pairs, unexpected = _pair(wanted, stored)
            if self._strict:
                self._problems += [f"missing: {where((*path, key))}" for key, _ in wanted if key not in pairs]
                self._problems += [f"unexpected: {where((*path, key))}" for key in unexpected]
            elif not wanted and trees.leaves(saved):  # As in an optimizer that has not yet taken a step.
                notify(f"{where(path)} is empty in the template, so the tensors saved there are not loaded")
            for key, child in wanted:
                if key in pairs:
                    self._compare(child, pairs[key], (*path, key))
        elif problem := self._mismatch(template, saved):
            self._problems.append(f"mismatched: {where(path)} {problem}")
        else:
            self._targets.append((saved, template))

    def _mismatch(self, template: Any, saved: Any) -> str | None:
        if not isinstance(saved, Leaf):
            return f"is a {type(template).__name__}, but a {type(saved).__name__} was saved"
        info, adapter = self._source.info(saved.key), adapter_for(template)
        stored = f"{info.dtype_name} {info.shape}"
        if adapter is None:
            is_number = type(template) in (bool, int, float) and not info.shape and info.dtype != object
            return None if is_number else f"is a {type(template).__name__}, but a {stored} tensor was saved"
        try:
            dtype, shape = adapter.describe(template)
        except UnsupportedTypeError as error:
            return f"cannot be filled: {error}"
        if (dtype.name, shape) != (info.dtype_name, info.shape):
            return f"is {dtype.name} {shape}, but {stored} was saved"
        return None if adapter.is_fillable(template) else "is read-only"

    def _apply(self, template: Any, saved: Any) -> Any:
        if isinstance(saved, Leaf):
            adapter = adapter_for(template)
            if adapter is None:
                return self._source[saved.key].item()
            return adapter.fill(template, partial(self._source._read, saved.key))
        if _takes_whole(template, saved):
            if not isinstance(template, list):
                return saved
            template[:] = saved
            return template
        wanted = trees.children(template) or []
        pairs, _ = _pair(wanted, trees.children(saved) or [])
        items = [(key, self._apply(child, pairs[key]) if key in pairs else child) for key, child in wanted]
        if isinstance(template, MutableMapping | list):
            for key, value in items:
                template[key] = value
            return template
        if trees.is_named_tuple(template):
            return trees.rebuild(template, items)
        return type(template)(dict(items) if isinstance(template, Mapping) else [value for _, value in items])


def _variable_path(key: str) -> str:
    """A "/" inside a name stays escaped as ".S", or ["a/b"] and ["a"]["b"] could take each other's tensor."""
    return key.removesuffix(ATTRIBUTES + VARIABLE).replace("..", ".")


def _check_depth(node: Any, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"the template contains itself, or nests deeper than {MAX_DEPTH} levels")
    for _, child in trees.children(node) or ():
        _check_depth(child, depth + 1)


def _takes_whole(template: Any, saved: Any) -> bool:
    """Plain values are replaced, and so is a plain sequence whose length differs, such as a history."""
    if type(template) in (list, tuple) and type(saved) in (list, tuple) and len(template) != len(saved):
        return not trees.leaves(saved) and not any(
            adapter_for(value) for _, value in trees.terminals(template)
        )
    return type(template) in PLAIN and not trees.leaves(saved)


def _pair(wanted: trees.Items, stored: trees.Items) -> tuple[dict[Any, Any], list[Any]]:
    """The saved child for each of the template's keys, and the saved keys that are left over."""
    left = dict(stored)
    pairs = {key: left.pop(key) for key, _ in wanted if key in left}
    # torch.distributed.checkpoint turns integer keys into strings.
    pairs |= {key: left.pop(str(key)) for key, _ in wanted if key not in pairs and str(key) in left}
    return pairs, list(left)
