"""torch.distributed.checkpoint in one process. tests/training/test_loops.py has several."""

import dataclasses
import io
import os

import numpy as np
import pytest

import bundle
from tests.support.samples import assert_same, flip

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def dcp(torch):
    import torch.distributed.checkpoint

    return torch.distributed.checkpoint


def test_values_of_every_kind(torch, dcp, here):
    def state(n):
        rng = ("MT", np.full(3, n), torch.full((2,), n))
        return {
            "w": [torch.full((2, 3), n).bfloat16().T, {"n": n}],
            "rng": rng,
            "betas": (0.9, n),
            "ids": [n, None],
        }

    dcp.save(state(1), storage_writer=bundle.dcp.StorageWriter("m"))
    assert_same(bundle.load("m"), state(1))
    dcp.load(target := state(2), storage_reader=bundle.dcp.StorageReader("m"))
    assert_same(target, state(1))


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_any_checkpoint_loads_and_is_cast_as_torch_would(torch, dcp, here, name):
    bundle.save(name, {"a": np.ones(2), "unused": np.ones(1)})
    dcp.load(target := {"a": torch.zeros(2)}, storage_reader=bundle.dcp.StorageReader(name))
    assert_same(target, {"a": torch.ones(2)})


def test_failures(torch, dcp, here):
    dcp.save({"a": torch.ones(2)}, storage_writer=bundle.dcp.StorageWriter("m"))
    with pytest.raises(dcp.CheckpointException, match=r"cannot save state\['b'\]"):
        dcp.save({"a": torch.zeros(2), "b": object()}, storage_writer=bundle.dcp.StorageWriter("m"))
    assert_same(bundle.load("m"), {"a": torch.ones(2)})
    flip("m.data-00000-of-00002", 0)
    with pytest.raises(dcp.CheckpointException, match="'a' fails its checksum"):
        dcp.load({"a": torch.zeros(2)}, storage_reader=bundle.dcp.StorageReader("m"))
    assert len(os.listdir()) == 3


def round_trip(dcp, state, target, saving=None, loading=None):
    dcp.save(state, storage_writer=bundle.dcp.StorageWriter("m"), planner=saving)
    dcp.load(target, storage_reader=bundle.dcp.StorageReader("m"), planner=loading)
    return target


def test_integer_keys_and_streams_survive(torch, dcp, here):
    def state(n):
        return {
            "state": {0: {"w": torch.full((2,), n)}, "1": torch.ones(1)},
            "stream": io.BytesIO(bytes([n])),
        }

    assert_same(round_trip(dcp, state(1), state(2)), state(1))
    assert_same(bundle.load("m"), state(1))


def test_a_nested_dict_that_is_not_flattened(torch, dcp, here):
    flags = {"flatten_state_dict": False, "flatten_sharded_tensors": False}
    state, target = ({"w": torch.full((2,), n), "more": {"a": {"b": n}}} for n in (1, 2))
    assert_same(
        round_trip(dcp, state, target, dcp.DefaultSavePlanner(**flags), dcp.DefaultLoadPlanner(**flags)),
        state,
    )


@pytest.mark.parametrize("own_data", [["a list"], {"w": ("w",)}])
def test_a_planner_is_obeyed(torch, dcp, here, own_data):
    class Planner(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return super().transform_object(item, value * 2)

        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            return plans, dataclasses.replace(metadata, planner_data=own_data)

    found = round_trip(dcp, {"w": torch.ones(1), "n": 2}, {"w": torch.zeros(1), "n": 0}, Planner())
    assert_same(found, {"w": torch.full((1,), 2.0), "n": 4})


def test_a_planner_of_another_lineage(torch, dcp, here):
    inner = dcp.DefaultSavePlanner()
    methods = {name: staticmethod(getattr(inner, name)) for name in dcp.SavePlanner.__abstractmethods__}
    state = {"w": torch.ones(1), "n": 2}
    assert_same(
        round_trip(dcp, state, {"w": torch.zeros(1), "n": 0}, type("Own", (dcp.SavePlanner,), methods)()),
        state,
    )
