"""A pipeline of torch's, whose stages each hold some of the layers."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import bundle
from tests.training import jobs

LAYERS = 6


class Stage(torch.nn.Module):
    def __init__(self, seed, layers=LAYERS):
        super().__init__()
        rank, size = dist.get_rank(), dist.get_world_size()
        self.layers = torch.nn.ModuleDict()
        for number in range(rank * layers // size, (rank + 1) * layers // size):
            torch.manual_seed(100 * seed + number)
            self.layers[str(number)] = torch.nn.Linear(4, 4)

    def forward(self, values):
        for layer in self.layers.values():
            values = layer(values).tanh()
        return values


def state_of(model):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == axes], "lr": 0.01 * axes} for axes in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
    }


def train(folder, last, seed):
    rank, size, state = dist.get_rank(), dist.get_world_size(), state_of(model := Stage(seed))
    schedule = ScheduleGPipe(PipelineStage(model, rank, size, torch.device("cpu")), 4, torch.nn.MSELoss())
    with bundle.CheckpointManager(folder) as manager:
        found = manager.restore(into=state)
        for step in range(found.step + 1 if found else 1, last + 1):
            batch = torch.randn(8, 4, generator=torch.manual_seed(step))
            state["optimizer"].zero_grad()
            schedule.step(*[batch] * (rank == 0), target=batch.flip(1) if rank == size - 1 else None)
            state["optimizer"].step(), state["schedule"].step()
            manager.save(step, state)
            jobs.is_training.set()
    jobs.is_training.set()
    dist.all_gather_object(parts := [None] * size, model.state_dict())
    if rank == 0:
        torch.save({key: value for part in parts for key, value in part.items()}, f"{folder}.pt")


def lacking_layers():
    with bundle.CheckpointManager("broken") as manager:
        with pytest.raises(bundle.MismatchError) as raised:
            manager.restore(into=state_of(Stage(0, LAYERS - 2)))
        assert sorted({path[1].split(".")[1] for path in raised.value.unexpected}) == ["4", "5"]


if __name__ == "__main__":
    jobs.launch(2, train, "straight", 20, 0)
    jobs.launch(2, train, "broken", 1, 0)
    for seed in (1, 2, 3):
        jobs.launch(2, train, "broken", 20, seed, kill_within=0.15)
    jobs.launch(2, train, "broken", 20, 4)
    jobs.expect_equal("straight.pt", "broken.pt")
    for ranks, last in ((2, 5), (3, 10), (1, 15), (2, 20)):
        jobs.launch(ranks, train, "moved", last, last - 5)
    jobs.expect_equal("straight.pt", "moved.pt")
    jobs.launch(2, lacking_layers)
