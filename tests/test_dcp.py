"""torch.distributed.checkpoint in one process. tests/training/test_loops.py has several."""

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
