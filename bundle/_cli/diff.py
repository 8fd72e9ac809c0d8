import math

import click

from bundle import ops
from bundle._checkpoint import load as opening
from bundle._cli import options, output
from bundle._cli.ls import described
from bundle._core.source import Source
from bundle._storage import Options
from bundle.ops._diff import Diff, TensorDiff
from bundle.ops._select import select_each


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--atol", type=float, default=0.0, help="Absolute tolerance.")
@click.option("--rtol", type=float, default=0.0, help="Tolerance relative to the larger magnitude.")
@options.include
@options.exclude
@options.as_json
@options.storage_options
def diff(
    a: str,
    b: str,
    atol: float,
    rtol: float,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    as_json: bool,
    storage_options: Options,
) -> None:
    """Compare two checkpoints. Exits with 1 if they differ."""
    sides = [opening.as_tensors(path, storage_options) for path in (a, b)]
    first, second = map(Source, select_each(sides, include, exclude) if include or exclude else sides)
    with first, second, output.progress("comparing", None):
        result = ops.diff(first, second, atol=atol, rtol=rtol)
    if as_json:
        tensors = {
            key: {**vars(t), "a": described(t.a), "b": described(t.b), "equal": t.equal}
            for key, t in result.tensors.items()
        }
        output.say_json({"equal": result.equal, **vars(result), "tensors": tensors})
    else:
        _print(result, a, b)
    if not result.equal:
        raise SystemExit(1)


def _print(result: Diff, a: str, b: str) -> None:
    output.say(
        *(f"only in {a}: {key}" for key in result.only_in_a),
        *(f"only in {b}: {key}" for key in result.only_in_b),
    )
    for key, tensor in result.tensors.items():
        before, after = (f"{info.dtype_name} {list(info.shape)}" for info in (tensor.a, tensor.b))
        if before != after:
            output.say(f"{key}: {before} -> {after}")
    output.say(*(f"{path}: {output.brief(x)} -> {output.brief(y)}" for path, (x, y) in result.values.items()))
    if moved := {key: tensor for key, tensor in result.tensors.items() if tensor.differing}:
        # A step counter would dwarf every layer, so only floating-point tensors set the scale.
        floats = [t.max_abs for t in moved.values() if t.max_abs and "float" in t.a.dtype_name]
        scale = max(filter(math.isfinite, floats), default=1.0)
        rows = [(key, f"{t.differing:,}", *_figures(t, scale)) for key, t in moved.items()]
        output.table([("KEY", "DIFFERING", "MAX ABS", "MAX REL", ""), *rows], right=(1, 2, 3))
    output.say(*(f"{path}: not compared, as it cannot be read" for path in result.unread))
    unequal = sum(not tensor.equal for tensor in result.tensors.values())
    output.say(f"{unequal:,} of {output.counted(len(result.tensors), 'common tensor')} differ")


def _figures(tensor: TensorDiff, scale: float) -> tuple[str, str, str]:
    if tensor.max_abs is None:
        return "", "", ""
    if not math.isfinite(tensor.max_abs):
        drawn = "!" * 30
    else:
        drawn = "" if "int" in tensor.a.dtype_name else output.bar(min(1.0, tensor.max_abs / scale), 30)
    return f"{tensor.max_abs:.3g}", f"{tensor.max_rel:.3g}", drawn
