"""Run by torchrun. Writes with DeepSpeed or torch, and saves beside each checkpoint what it should hold."""

import os
import sys

import torch
import torch.distributed as dist


class Net(torch.nn.Module):
    """Sizes that the ranks do not divide, a tied head, a frozen layer and buffers."""

    def __init__(self):
        super().__init__()
        self.words, self.fixed = torch.nn.Embedding(13, 5), torch.nn.Linear(5, 5).requires_grad_(False)
        self.mix, self.out = torch.nn.Conv1d(5, 5, 3, padding=1), torch.nn.Linear(5, 13, bias=False)
        self.out.weight = self.words.weight
        self.register_buffer("seen", torch.tensor(2**40 + 1))
        self.register_buffer("scale", torch.rand(3))

    def forward(self, tokens):
        return self.out(self.mix(self.fixed(self.words(tokens)).mT).mT).float().square().mean()


def zero():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would run a compiler.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    for stage, more in ((1, {}), (2, {"parameter_alignment": True}), (3, {})):
        torch.manual_seed(0)
        net = Net()
        expected = {key: value.bfloat16() for key, value in net.state_dict().items() if "fixed" in key}
        groups = [
            {"params": [p for p in net.parameters() if p.requires_grad and (p.ndim > 1) == big]}
            for big in (1, 0)
        ]
        options = {"stage": stage, "reduce_bucket_size": 500, **more}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": True},
            "zero_optimization": options,
        }
        engine = deepspeed.initialize(model=net, optimizer=torch.optim.Adam(groups), config=config)[0]
        engine.backward(engine(torch.randint(13, (1, 4))))
        engine.step()
        engine.save_checkpoint(f"zero{stage}", tag="mine")
        trained = net.named_parameters(remove_duplicate=False)
        expected |= {name: safe_get_full_fp32_param(p) for name, p in trained if p.requires_grad}
        if dist.get_rank() == 0:
            torch.save(expected | {"seen": net.seen, "scale": net.scale.float()}, f"zero{stage}.pt")


def dtensors():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    layouts = {
        "grid": [Shard(0), Shard(1)],
        "twice": [Shard(1), Shard(1)],
        "copies": [Replicate(), Shard(0)],
        "everywhere": [Replicate(), Replicate()],
    }
    state = {key: distribute_tensor(torch.rand(5, 3), mesh, own) for key, own in layouts.items()}
    layer = parallelize_module(torch.nn.Linear(3, 12), mesh["tensor"], ColwiseParallel())
    state |= {**fully_shard(layer, mesh=mesh["data"]).state_dict(), "buffer": torch.arange(3)}
    expected = {key: getattr(value, "full_tensor", value.clone)() for key, value in state.items()}
    unreduced = {
        "w": torch.distributed.tensor.DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])
    }
    for folder, own in (("ranks", state), ("partial", unreduced)):
        os.makedirs(folder, exist_ok=True)
        torch.save(own, f"{folder}/model_world_size_4_rank_{dist.get_rank()}.pt")
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter("headers", save_distributed=True))
    form = dcp.filesystem.SerializationFormat.SAFETENSORS
    dcp.save(state | {"step": 7}, storage_writer=dcp.FileSystemWriter("metadata", serialization_format=form))
    if dist.get_rank() == 0:
        torch.save(expected, "expected.pt")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    dist.barrier()
    dist.destroy_process_group()
