"""What `--base` does: it gives a delta the bases that have moved."""

from collections.abc import Sequence

import click

from bundle._core.tensors import Tensors
from bundle._formats.bundle.reader import BundleTensors
from bundle._storage import Options


def open_with_bases(path: str, bases: Sequence[str], storage_options: Options) -> Tensors:
    from bundle.ops._hub import open_named  # It would double the modules that `show` starts with.

    tensors = open_named(path, storage_options)
    give_bases([tensors], bases, storage_options)
    return tensors


def give_bases(inputs: Sequence[Tensors], bases: Sequence[str], storage_options: Options) -> None:
    """The first base is that of each delta among the inputs. Each further one is that of the one before."""
    if not bases:
        return
    deltas = [tensors for tensors in inputs if isinstance(tensors, BundleTensors) and tensors.is_delta]
    if not deltas:
        raise click.UsageError(f"{inputs[0].name} is no delta, so it has no --base; --against makes one")
    for delta in deltas:
        delta.use_base(open_with_bases(bases[0], bases[1:], storage_options))
