"""Models in half precision, beside a torch script that holds them whole."""

from collections.abc import Iterator
from functools import partial
from subprocess import check_output
from sys import executable

import torch
from safetensors.torch import load_file, save_file
from timing import OURS, Row, against, fresh_folder, race

import bundle
from bundle import ops

RESULT = "out/m.safetensors"
clear = partial(fresh_folder, "out")


def model(seed: int, dtype: torch.dtype) -> str:
    """110 million parameters."""
    shapes = {"embedding": (32_768, 768)}
    for layer in range(12):
        shapes |= {f"{layer}.{name}": (768, 768) for name in "qkvo"}
        shapes |= {f"{layer}.up": (3072, 768), f"{layer}.down": (768, 3072), f"{layer}.norm": (768,)}
    generator, path = torch.manual_seed(seed), f"{seed}-{str(dtype)[6:]}.safetensors"
    save_file(
        {key: (torch.randn(shape, generator=generator) / 50).to(dtype) for key, shape in shapes.items()}, path
    )
    return path


def means() -> Iterator[Row]:
    for dtype in (torch.bfloat16, torch.float16):
        paths = [model(seed, dtype) for seed in range(3)]

        def ours(paths: list[str] = paths) -> None:
            bundle.save(RESULT, ops.average(paths), durable=False)

        def theirs(paths: list[str] = paths, dtype: torch.dtype = dtype) -> None:
            inputs = list(map(load_file, paths))
            save_file(
                {key: (sum(own[key].float() for own in inputs) / 3).to(dtype) for key in inputs[0]}, RESULT
            )

        def check(*_: object, paths: list[str] = paths) -> None:
            mean = sum(load_file(path)["0.up"].double() for path in paths) / 3
            torch.testing.assert_close(load_file(RESULT)["0.up"].double(), mean, rtol=2**-7, atol=1e-7)

        times = race({OURS: ours, "a torch script": theirs}, clear, check)
        yield from against(f"The mean of three in {str(dtype)[6:]}", times, {"a torch script": 0.7})


def casting() -> Iterator[Row]:
    path = model(0, torch.float32)
    contenders = {
        OURS: lambda: bundle.save(RESULT, ops.cast(path, "float16"), durable=False),
        "a torch script": lambda: save_file(
            {key: own.half() for key, own in load_file(path).items()}, RESULT
        ),
    }
    times = race(
        contenders,
        clear,
        lambda *_: torch.testing.assert_close(
            load_file(RESULT)["0.up"], load_file(path)["0.up"].half(), rtol=0, atol=0
        ),
    )
    yield from against("Cast float32 to float16", times, {"a torch script": 1.2})


def listing() -> Iterator[Row]:
    line = [executable, "-m", "bundle", "ls", model(0, torch.bfloat16)]
    times = race({OURS: partial(check_output, [*line, "--stats"]), "plain `ls`": partial(check_output, line)})
    yield from against("`ls --stats` in bfloat16, whole process", times, {"plain `ls`": 2})


def run() -> Iterator[Row]:
    for part in (means, casting, listing):
        yield from part()
