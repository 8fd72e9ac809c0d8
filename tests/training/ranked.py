"""What each of several torch ranks does: `ranked.py FOLDER ACTION`."""

import os
import signal
import sys
import time
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

import bundle
from bundle._formats.bundle.index import stored_size
from bundle._storage import resolve
from bundle._storage.backends import local

os.chdir(sys.argv[1])
dist.init_process_group("gloo")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
MESH = dist.init_device_mesh("cpu", (SIZE,))
WRAPPERS = {"ddp": torch.nn.parallel.DistributedDataParallel, "fsdp": lambda net: fully_shard(net, mesh=MESH)}
TABLE = torch.arange(3 << 20, dtype=torch.float32).reshape(-1, 1024)
warnings.simplefilter("error", bundle.Notice)


def objects(wrapper, seed):
    torch.manual_seed(seed)
    model = WRAPPERS[wrapper](torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 1)))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.1 + seed)}


def train(state):
    loss = state["model"](torch.ones(3, 5)).square().sum()
    loss.backward()
    state["optimizer"].step(), state["optimizer"].zero_grad()
    return loss.item()


def zero(seed):
    model = objects("ddp", seed)["model"]
    return {
        "model": model,
        "optimizer": ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1),
    }


def batch_norm(mean):
    (norm := torch.nn.BatchNorm1d(1)).running_mean.fill_(mean)
    return norm


def own(value):
    return {"cursor": bundle.PerRank({"at": torch.tensor(value)}), "random": bundle.RandomStates()}


def wrapped(fill):
    """Each rank has two rows that are not neighbours."""
    rows = [RANK, RANK + SIZE]
    shards = LocalShardsWrapper([torch.full((1, 2), fill(row)) for row in rows], [(row, 0) for row in rows])
    return DTensor.from_local(shards, MESH, [Shard(0)], run_check=False, shape=(2 * SIZE, 2), stride=(2, 1))


def save():
    for wrapper in WRAPPERS:
        state = objects(wrapper, 0)
        train(state)
        with bundle.CheckpointManager(wrapper) as manager:
            manager.save(1, state)
        torch.save([train(state) for _ in range(3)], f"{wrapper}-{RANK}.pt")

    with bundle.CheckpointManager("own") as manager:
        torch.manual_seed(RANK)
        manager.save(1, own(RANK + 10))
        drawn, state = torch.rand(3), own(0)
        manager.restore(into=state)
        assert state["cursor"].value["at"] == RANK + 10 and torch.equal(torch.rand(3), drawn)

    with bundle.CheckpointManager("unmarked") as manager:
        experts = TABLE.clone()
        experts[1234, 567] = -RANK  # One value, which no sample would find.
        manager.save(
            1,
            {"experts": experts, "norm": batch_norm(RANK)},
            {"loss": RANK} | {"top": 5} if RANK else {"loss": 0},
        )
        found = manager.restore(into={"experts": TABLE * 0, "norm": batch_norm(-1)})
        assert torch.equal(found.state["experts"], experts) and found.state["norm"].running_mean == RANK
        assert found.metrics == {"loss": 0.5, "top": 5}
    with bundle.CheckpointManager("ordinary") as manager:
        manager.save(1, {"norm": batch_norm(RANK), "random": bundle.RandomStates()})
    with bundle.CheckpointManager("zero") as manager:
        train(state := zero(0))
        manager.save(1, state)
        manager.restore(into=(other := zero(1)))
        assert [train(state) for _ in range(3)] == [train(other) for _ in range(3)]
    with pytest.raises(BaseException, match="differ"):
        dist.checkpoint.save({"at": torch.tensor(RANK)}, storage_writer=bundle.dcp.StorageWriter("differing"))

    with bundle.CheckpointManager("wrapper") as manager:
        manager.save(1, {"w": wrapped(float)})
        assert manager.restore().state["w"][:, 0].tolist() == list(range(2 * SIZE))
        manager.restore(into={"w": (target := wrapped(lambda _: -1.0))})
        assert [shard[0, 0] for shard in target.to_local().local_shards()] == [RANK, RANK + SIZE]

    with bundle.CheckpointManager("table", incremental=True) as manager:
        for step in range(4):
            manager.save(step, {"table": distribute_tensor(TABLE, MESH, [Shard(0)]), "n": torch.tensor(step)})
        manager.wait()
        large = [entry.stat() for entry in os.scandir("table") if entry.stat().st_size > 1 << 20]
        assert len(large) == 3 * SIZE and len({status.st_ino for status in large}) == 2 * SIZE

    def drifted(step):
        return TABLE + (torch.arange(len(TABLE)) % 500 < step).view(-1, *[1] * (TABLE.ndim - 1))

    for steps in ((0, 1, 2), (3, 4)):
        with bundle.CheckpointManager("deltas", incremental=True, compress=True) as manager:
            manager.restore()
            for step in steps:
                manager.save(step, {"table": distribute_tensor(drifted(step), MESH, [Shard(0)])})
    assert all(torch.equal(bundle.load(f"deltas/ckpt-{step}")["table"], drifted(step)) for step in (2, 3, 4))
    sizes = {entry.inode(): entry.stat().st_size for entry in os.scandir("deltas")}
    assert sum(sizes.values()) < 2.1 * stored_size(resolve("deltas/ckpt-4"))

    descriptors, heard = len(os.listdir("/proc/self/fd")), []
    signal.signal(signal.SIGUSR1, lambda *_: heard.append(bundle.load("signalled")["step"]))
    with bundle.CheckpointManager("signalled", save_interval=1000, save_on=[signal.SIGUSR1]) as manager:
        for step in range(1, 6):
            if (step, RANK) == (3, 1):
                signal.raise_signal(signal.SIGUSR1)
            assert manager.save(step, {"step": step}) == (step == 3)
    assert heard == [3]
    deadline = time.monotonic() + 10  # gloo closes its sockets on a thread of its own.
    while len(os.listdir("/proc/self/fd")) > descriptors:
        assert time.monotonic() < deadline, "the manager left a descriptor open"
        time.sleep(0.05)


def resume():
    for wrapper in WRAPPERS:
        state = objects(wrapper, 1)
        with bundle.CheckpointManager(wrapper) as manager:
            manager.restore(into=state)
        assert [train(state) for _ in range(3)] == pytest.approx(torch.load(f"{wrapper}-0.pt"), rel=1e-4)

    with bundle.CheckpointManager("own") as manager:
        with pytest.raises(ValueError, match="skip='cursor'"):
            manager.restore(into=(state := own(-1)))
        with pytest.warns(bundle.Notice, match="cursor"):
            manager.restore(into=state, strict=False)
    assert state["cursor"].value["at"] == -1
    with bundle.CheckpointManager("ordinary") as manager:
        manager.restore(into={"norm": (norm := batch_norm(-1)), "random": bundle.RandomStates()})
    assert norm.running_mean in (0, 1)

    fill, counts = local._LocalReadFile._fill, []
    local._LocalReadFile._fill = lambda *arguments: counts.append(fill(*arguments)) or counts[-1]
    state = {"table": distribute_tensor(TABLE * 0, MESH, [Shard(0)]), "n": torch.tensor(0)}
    with bundle.CheckpointManager("table") as manager:
        manager.restore(into=state)
    dist.all_reduce(total := torch.tensor(sum(counts)))
    assert torch.equal(state["table"].full_tensor(), TABLE) and TABLE.nbytes < total <= 2.5 * TABLE.nbytes


globals()[sys.argv[2]]()
dist.barrier()
os._exit(0)  # gloo's threads sometimes abort the interpreter as it ends.
