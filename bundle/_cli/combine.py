from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import click

from bundle._cli import editing, options, tables
from bundle._cli.writing import write
from bundle._core.reporting import in_natural_order
from bundle._core.tensors import Tensors
from bundle._models.layers import IN_STACK, shared_segments
from bundle.ops._hub import open_named
from bundle.ops._merging.combine import combined
from bundle.ops._merging.heads import with_rest
from bundle.ops._merging.methods import METHODS
from bundle.ops._recipes.planning import Plan, Planned


@click.command()
@click.argument("models", type=options.PATH, metavar="MODEL...", nargs=-1)
@options.dest
@click.option("--recipe", metavar="FILE", help="Run this mergekit recipe, which names the models itself.")
@click.option(
    "--method", type=click.Choice(list(METHODS)), metavar="METHOD", help=f"One of {', '.join(METHODS)}."
)
@click.option("--base", metavar="BASE", help="The model that the others were tuned from.")
@click.option(
    "--weights", metavar="W,W,...", callback=options.numbers, help="One for each model; 1 by default."
)
@click.option("--density", type=float, help="The share of each difference that is kept; 1 by default.")
@click.option(
    "--t", type=float, help="How far slerp goes from the first model to the second; 0.5 by default."
)
@click.option("--scale", type=float, help="Multiplies what is added to the base; 1 by default.")
@click.option("--seed", type=int, help="For the choices of dare and della; 0 by default.")
@options.rest_from
@editing.flags
@options.writing
def combine(
    models: tuple[str, ...],
    recipe: str | None,
    method: str | None,
    base: str | None,
    rest_from: str | None,
    edits: editing.Edits,
    **given: Any,
) -> None:
    """Blend fine-tuned models, by a recipe or by flags."""
    settings = {name: given.pop(name) for name in ("weights", "density", "t", "scale", "seed")}
    if recipe is not None:
        if (
            models
            or method
            or base
            or rest_from
            or any(value is not None for name, value in settings.items() if name != "seed")
        ):
            raise click.UsageError(
                "a recipe names the models and their settings itself; only --seed goes with it"
            )
        dtype = edits.cast.name if edits.cast else None
        plan = Plan(recipe, settings["seed"] or 0, dtype, given["storage_options"])
        if given["dry_run"]:
            _print_groups(plan.planned)
        write(*edits.of_inputs([plan.result]), **given)
        return
    if not (models and method):
        raise click.UsageError("give --recipe FILE, or some models and --method")
    inputs = editing.open_each(models, given["storage_options"])
    bases = [] if base is None else [open_named(base, given["storage_options"])]

    def blend(parts: Sequence[Tensors]) -> Tensors:
        return combined(
            parts[len(bases) :], method, parts[0] if bases else None, bool(edits.cast), **settings
        )

    rest = editing.open_other(rest_from, edits, given["storage_options"])
    result = with_rest(edits.of_inputs([*bases, *inputs]), rest, blend)
    write(edits.of_result(result), **given)


def _print_groups(planned: list[Planned]) -> None:
    def spelt(settings: Mapping[str, Any]) -> str:
        return "".join(
            f" {name}={value if type(value) is bool else format(value, '.4g')}"
            for name, value in settings.items()
        )

    groups = defaultdict[tuple[str, str, str], list[str]](list)
    by_key = {entry.key: entry for entry in planned}
    for key, sources, shared in map(by_key.__getitem__, in_natural_order(by_key)):
        named = ", ".join(
            f"{name}{'' if layer is None else f'[{layer}]'}{spelt(settings)}"
            for name, layer, settings in sources
        )
        layer = match["stack"] + match["number"] if (match := IN_STACK.fullmatch(key)) else key
        groups[layer, named, spelt(shared).strip()].append(key)
    rows = [
        (keys[0] if len(keys) == 1 else f"{shared_segments(keys)}.* ({len(keys)})", named, shared)
        for (_, named, shared), keys in groups.items()
    ]
    tables.table([("TENSORS", "SOURCES", "PARAMETERS"), *rows])
