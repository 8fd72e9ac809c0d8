"""Training loops for the tests to run as processes: `loops.py NAME DIRECTORY [ARGUMENT...]`."""

import os
import signal
import sys

import numpy as np

import bundle
from bundle._storage.backends import local

STEPS = 8


def die_while_saving(step):
    """A kill that lands with part of that step's data on the disk."""
    write = local._LocalWriteFile.write_at

    def write_then_die(file, offset, data):
        if data and f".ckpt-{step}." in file._path:
            write(file, offset, data[: len(data) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        write(file, offset, data)

    local._LocalWriteFile.write_at = write_then_die


def torch_alone(directory, fatal_step):
    import torch

    die_while_saving(fatal_step)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    parts = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3),
    }
    with bundle.CheckpointManager(directory) as manager:
        if found := manager.restore():
            print("resumed", found.step)
            torch.set_rng_state(found.state["rng"])
            for name, part in parts.items():
                part.load_state_dict(found.state[name])
        for step in range(found.step + 1 if found else 1, STEPS + 1):
            optimizer.zero_grad()
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            parts["scheduler"].step()
            manager.save(
                step,
                {name: part.state_dict() for name, part in parts.items()} | {"rng": torch.get_rng_state()},
            )


def jax_alone(directory, fatal_step):
    import jax
    import optax

    die_while_saving(fatal_step)
    optimizer, params = optax.adamw(optax.linear_schedule(0.1, 0.01, STEPS)), {"w": jax.numpy.ones((8, 4))}
    state = {"params": params, "opt_state": optimizer.init(params), "key": jax.random.key(0)}

    @jax.jit
    def train(state):
        key, data, dropout = jax.random.split(state["key"], 3)
        x = jax.random.normal(data, (4, 8)) * jax.random.bernoulli(dropout, 0.5, (4, 8))
        grads = jax.grad(lambda params: ((x @ params["w"]) ** 2).mean())(state["params"])
        updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state, "key": key}

    with bundle.CheckpointManager(directory) as manager:
        if found := manager.restore(into=state):
            print("resumed", found.step)
            state = found.state
        for step in range(found.step + 1 if found else 1, STEPS + 1):
            state = train(state)
            manager.save(step, state)


def fsdp(directory, action):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor

    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), dist.init_device_mesh("cpu", (dist.get_world_size(),))

    def make(seed):
        torch.manual_seed(seed)
        model = fully_shard(torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 1)), mesh=mesh)
        return model, torch.optim.Adam(model.parameters(), lr=0.01 * (seed + 1))

    def train(model, optimizer):
        model(torch.ones(3, 5)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def state_of(model, optimizer, seed):
        columns = distribute_tensor(torch.arange(20.0).reshape(4, 5) + seed, mesh, [Shard(1 - seed)])
        extras = {
            "columns": columns,
            "replicated": torch.full((3,), seed),
            "none": torch.zeros(0, 2),
            "epoch": 5 + seed,
        }
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)) | extras

    def whole(node):
        if isinstance(node, dict):
            return {key: whole(child) for key, child in node.items()}
        return node.full_tensor() if isinstance(node, DTensor) else node

    def keep(name, state):
        gathered = whole(state)
        if rank == 0:
            torch.save(gathered, f"{directory}/{name}.pt")

    manager = bundle.CheckpointManager(f"{directory}/steps")
    if action == "save":
        model, optimizer = make(0)
        train(model, optimizer)
        state = state_of(model, optimizer, 0)
        dcp.save(state, storage_writer=bundle.dcp.StorageWriter(f"{directory}/sync"))
        dcp.async_save(state, storage_writer=bundle.dcp.StorageWriter(f"{directory}/async")).result()
        keep("saved", state)
        for step in (1, 2):
            manager.save(step, state)
        manager.wait()
        train(model, optimizer)
        keep("next", state_of(model, optimizer, 0)["model"])
        if rank == 1:
            die_while_saving(3)
        manager.save(3, state)
    else:
        for name in ("sync", "async", "steps"):
            model, optimizer = make(1)
            state = state_of(model, optimizer, 1)
            if name == "steps":
                found = manager.restore(into=state)
                os.write(1, f"resumed {found.step}\n".encode())
            else:
                dcp.load(state, storage_reader=bundle.dcp.StorageReader(f"{directory}/{name}"))
            set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
            keep(f"loaded-{name}", state)
            train(model, optimizer)
            keep(f"next-{name}", state_of(model, optimizer, 0)["model"])
    manager.close()
    dist.destroy_process_group()


def jax_ranks(directory, action, port, size, rank):
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, int(size), int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))

    def spread(array, *axes):
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, PartitionSpec(*axes)), array.__getitem__
        )

    w = np.arange(36, dtype=np.float32).reshape(6, 6)
    manager = bundle.CheckpointManager(directory)
    if action == "save":
        for step in (1, 2, 3):
            if (step, rank) == (3, "1"):
                die_while_saving(3)
            manager.save(step, {"w": spread(w + step, "x"), "mu": (spread(w[0] * step),), "step": step})
    else:
        found = manager.restore(
            into={"w": spread(w * 0, None, "x"), "mu": (spread(w[0] * 0, "x"),), "step": 0}
        )
        for array, expected in (
            (found.state["w"], w + found.step),
            (found.state["mu"][0], w[0] * found.step),
        ):
            (shard,) = array.addressable_shards
            assert shard.data.size < expected.size and np.array_equal(shard.data, expected[shard.index])
        print("resumed", found.step)
    manager.close()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
