"""The contract of names: each edit treats plain values as it treats tensors, and keeps metrics and ties."""

import json
import os

import numpy as np
import pytest

import bundle
from bundle import ops
from bundle._state.record import ATTRIBUTES, OBJECT_GRAPH_KEY, RECORD_KEY

pytestmark = pytest.mark.filterwarnings("ignore::bundle.Notice")  # Some edits find nothing to do.

TIED, METRICS = np.arange(2048, dtype=np.float32), {"loss": 0.25}
# Each plain value `n` lies beside a tensor `w`, and must share its fate.
NESTED = {"net": {"w": TIED, "n": 1}, "head": {"w": TIED, "n": 2}, "extra": {"w": np.ones(2, "f"), "n": 3}}
DOTTED = {f"{outer}.{inner}": value for outer, own in NESTED.items() for inner, value in own.items()}
INPUTS = {
    "dotted": ("m", DOTTED, {}),
    "dotted torch": ("m.pt", DOTTED, {}),
    "nested": ("m", NESTED, {}),
    "nested torch": ("m.pt", NESTED, {}),
    "graph": ("m", NESTED, {"object_graph": True}),
}
ALL = {"net": 1, "head": 2, "extra": 3}
EDITS = {
    "copy": (bundle.open, ALL),
    "include": (lambda m: ops.select(m, include=["net[./]*", "head[./]*"]), {"net": 1, "head": 2}),
    "exclude": (lambda m: ops.select(m, exclude="extra[./]*"), {"net": 1, "head": 2}),
    "rename": (lambda m: ops.rename(m, {"^extra": "more"}), {"net": 1, "head": 2, "more": 3}),
    "rename twice": (
        lambda m: ops.select(ops.rename(m, {"^extra": "x", "^net": "extra"}), exclude="x*"),
        {"extra": 1, "head": 2},
    ),
    "readable": (lambda m: ops.rename(m, readable=True), ALL),
    "cast": (lambda m: ops.cast(m, "float64"), ALL),
    "strip": (ops.strip_optimizer, ALL),
    "average": (lambda m: ops.average([m, m]), ALL),
    "combine": (lambda m: ops.combine([m, m], method="ties", base=m), ALL),
    "union": (lambda m: ops.union([m, m]), ALL),
    "concat": (lambda m: ops.concat([m, m], {"extra[./]*w*": 0}), ALL),
    "map": (lambda m: ops.map(lambda _, w: w * 2, m, include="extra[./]*w*"), ALL),
}


def flat(state, above=""):
    if not isinstance(state, dict):
        return {above[1:].partition(ATTRIBUTES)[0].replace(".", "/"): state}
    return {name: value for key, own in state.items() for name, value in flat(own, f"{above}/{key}").items()}


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("edit", EDITS)
def test_plain_values_share_the_fate_of_the_tensors_beside_them(here, edit, kind):
    (path, state, options), (edited, expected) = INPUTS[kind], EDITS[edit]
    bundle.save(path, state, **options)
    for out in ("out", "out.pt"):
        bundle.save(out, edited(path))
        found = flat(bundle.load(out, framework="numpy"))
        found.pop(OBJECT_GRAPH_KEY, None)
        assert found.keys() == {f"{outer}/{inner}" for outer in expected for inner in "wn"}
        assert {outer: found[f"{outer}/n"] for outer in expected} == expected
        assert found["head/w"].tolist() == TIED.tolist()


@pytest.mark.parametrize("state", [DOTTED, NESTED], ids=["dotted", "nested"])
@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("edit", [*EDITS, "merge"])
def test_metrics_and_ties_survive(here, cli, edit, state, graph):
    with bundle.CheckpointManager("run", object_graph=graph) as manager:
        manager.save(1, state, METRICS)
    if edit == "merge":
        bundle.merge(["run/ckpt-1"], "run/ckpt-1")
    else:
        bundle.save("copy", EDITS[edit][0]("run/ckpt-1"))
        bundle.save("run/ckpt-1", bundle.open("copy"))
    assert bundle.CheckpointManager("run").restore().metrics == METRICS
    with bundle.open("run") as source:
        tied = [source.info(key).nbytes for key in source if source.info(key).shape == TIED.shape]
        assert json.loads(source[RECORD_KEY].item())["version"] == 2
    assert len(tied) == 2 and sum(map(os.path.getsize, here.glob("run/ckpt-1.data*"))) < sum(tied)
