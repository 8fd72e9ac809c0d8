"""Seeded tensors, and exact comparison."""

import io
import itertools
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle._core import dtypes
from bundle._formats.bundle import entries
from tests.support.oracles import ROOT
from tests.support.servers import LOOPBACK, free_ports

BUNDLE_DTYPES = list(entries.CODES)
_BITS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2, "float4_e2m1fn": 4, "bool": 1}
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
DATA = ".data-00000-of-00001"


def random_array(rng, name, shape):
    """Any bit pattern, NaNs included."""
    dtype, count = dtypes.BY_NAME[name], int(np.prod(shape))
    if not dtype.itemsize:
        elements = [rng.bytes(rng.choice([0, 1, 5, 127, 128, 300])) for _ in range(count)]
        return np.array(elements, dtype.numpy).reshape(shape)
    raw = rng.integers(0, 1 << _BITS.get(name, 8), count * dtype.itemsize, np.uint8)
    return raw.view(dtype.numpy).reshape(shape)


def random_shape(rng, least=0, ranks=(0, 1, 2, 3)):
    return tuple(int(n) for n in rng.integers(least, 6, rng.choice(ranks)))


def random_grid(rng, shape):
    """Regions that tile the shape, in random order. An uncut axis is spelt either way."""
    axes = []
    for size in shape:
        edges = sorted({0, size, *map(int, rng.integers(0, size + 1, rng.integers(0, 3)))})
        spans = [slice(a, b) for a, b in itertools.pairwise(edges)]
        axes.append(spans if len(spans) > 1 or (spans and rng.random() < 0.5) else [slice(None)])
    regions = list(itertools.product(*axes))
    return [regions[at] for at in rng.permutation(len(regions))]


def save_sliced(prefix, tensors, rng):
    with bundle.BundleWriter(prefix, durable=False) as writer:
        for key, array in tensors.items():
            for region in random_grid(rng, array.shape):
                writer.add_slice(key, array.shape, region, array[(*region, ...)])


def fingerprint(value):
    """Equal only for the same container types, dtypes, shapes and bits."""
    if isinstance(value, np.ndarray):
        content = value.tolist() if value.dtype == object else value.tobytes()
        return dtypes.from_numpy(value.dtype).name, value.shape, content
    if isinstance(value, Mapping):
        return "mapping", {key: fingerprint(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, getattr(value, "_fields", None), [fingerprint(child) for child in value]
    if type(value).__module__.startswith("torch"):
        import torch

        plain = value.detach().resolve_conj().resolve_neg().reshape(-1).clone()
        return value.dtype, value.shape, plain.view(torch.uint8).tolist() if plain.numel() else []
    if type(value).__module__.startswith("jax"):
        return "jax", fingerprint(np.asarray(value))
    if isinstance(value, set | frozenset):
        return type(value).__name__, sorted(map(repr, value))
    if isinstance(value, io.BytesIO):
        return "stream", value.getvalue()
    return type(value).__name__, hex(value) if type(value) is int else repr(value)


def assert_same(actual, expected):
    assert fingerprint(actual) == fingerprint(expected)


def files(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in sorted(Path(folder).rglob("*")) if p.is_file()
    }


def flip(path, position, bit=0):
    with open(path, "r+b") as file:
        file.seek(position, os.SEEK_END if position < 0 else os.SEEK_SET)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1 << bit]))


def child_environment():
    return {**os.environ, "PYTHONPATH": str(ROOT)}


def start_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE, text=True, **options)


def python(*arguments, exits=0):
    """Run a child interpreter to its end."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=child_environment(), capture_output=True, text=True, timeout=600)
    assert result.returncode == exits, result.stdout + result.stderr[-6000:]
    return result


def torchrun(ranks, *arguments, exits=0):
    rendezvous = f"--master-addr={LOOPBACK}", f"--master-port={free_ports(1)[0]}", f"--local-addr={LOOPBACK}"
    return python(
        "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous, *arguments, exits=exits
    )
