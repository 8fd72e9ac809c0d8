"""Blends fine-tunes that have different heads. One model supplies whatever they do not share."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from bundle._core.derived import Derived, Operand
from bundle._core.errors import BundleError
from bundle._core.tensors import Tensors
from bundle._models.model import Model, align
from bundle._models.names import TASK_HEAD
from bundle._state.remap import rekeyed

_OF_HEAD = ("architectures", "id2label", "label2id", "num_labels", "problem_type", "finetuning_task")


def with_rest(
    inputs: Sequence[Tensors], rest: Tensors | None, blend: Callable[[Sequence[Tensors]], Tensors]
) -> Tensors:
    if rest is None:
        return blend(inputs)
    config, models = Model(rest).config, list(map(Model, inputs))
    head = {field: config.get(field) for field in _OF_HEAD}
    has_one_task = all(model.config.get(field) == value for model in models for field, value in head.items())
    found = [align(rest.keys(), model) for model in models]

    def is_shared(key: str) -> bool:
        """Heads of one shape may still have been trained for different labels."""
        infos = (tensors.find([names.get(key, "")])[0] for tensors, names in zip(inputs, found, strict=True))
        has_one_shape = all(info and info.shape == rest.info(key).shape for info in infos)
        return has_one_shape and (has_one_task or not TASK_HEAD.match(key))

    shared = list(filter(is_shared, rest.keys()))
    if 2 * sum(rest.info(key).nbytes for key in shared) < sum(
        info.nbytes for info in rest.infos(rest.keys())
    ):
        raise BundleError(
            f"the inputs share less than half of {rest.name}, so it is not a model of their kind"
        )
    bodies = [
        rekeyed(
            tensors,
            {key: names[key] for key in shared},
            replace(tensors.context, tree=None, config={**tensors.context.config, **head}),
        )
        for tensors, names in zip(inputs, found, strict=True)
    ]
    body = blend(bodies)
    origins: dict[str, Operand] = {key: (body if key in body else rest, key) for key in rest.keys()}
    return Derived([body, rest], origins, replace(rest.context, metrics={}))
