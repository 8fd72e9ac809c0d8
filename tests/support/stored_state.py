"""What tests/fixtures holds."""

import io
from argparse import Namespace
from collections import Counter, OrderedDict, namedtuple
from pathlib import Path, PurePosixPath, PureWindowsPath

import ml_dtypes
import numpy as np

TENSORS_ONLY = {
    "model": {"w": np.arange(6, dtype=np.float32).reshape(2, 3)},
    "layers": [np.ones(2, ml_dtypes.bfloat16)],
}
METRICS = {"loss": 0.25, "worst": float("inf")}


def every_node():
    state_dict = OrderedDict(weight=np.zeros(1))
    state_dict._metadata = {"": {"version": 2}}
    return TENSORS_ONLY | {
        "model/w": np.int16(-3),
        7: (None, True, -1, 2**80, 0.1, float("nan"), "é", b"\0\xff"),
        "named": namedtuple("Moments", "mu nu")(np.ones(1), []),
        "mappings": [state_dict, OrderedDict(b=1, a=2), Counter({30: 1})],
    }


def nodes_of_version_2():
    tied = np.arange(66_000, dtype=np.float32)  # Large enough for block checksums too.
    return {
        "sets": [{1, "a"}, frozenset({(2, 3)})],
        "paths": [PurePosixPath("/data/a b"), PureWindowsPath("C:/data"), Path("relative/x")],
        "args": Namespace(lr=0.1, w=np.ones(2)),
        "stream": io.BytesIO(b"\0\xff"),
        "tied": [tied, tied],
    }


def drifting(step):
    """Floats that change in a few places, in all places, and where they are small."""
    values = ((np.arange(4096) ** 3 % 4099 - 2049) / 4096).astype(np.float16)
    sparse, dense, split = (values.copy() for _ in range(3))
    sparse[:step] += 1
    dense.view(np.uint16)[...] += step
    split.view(np.uint16)[abs(values) < 0.025] += step
    return {"sparse": sparse, "dense": dense, "split": split}
