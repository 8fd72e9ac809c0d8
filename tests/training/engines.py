"""DeepSpeed engines on several CPU ranks. Usage: JOB [STAGE...]"""

import os
import sys
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import accelerate
import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param

import bundle
from tests.formats.ranked_writers import Net
from tests.support.models import logits, pretrained, tiny
from tests.support.samples import flip
from tests.training import jobs

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would run a compiler.
deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True
HALF = {"bf16": {"enabled": True}}


def engine_of(stage, seed, options=HALF, net=None):
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    torch.manual_seed(seed)
    net = net or Net()
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if (p.ndim > 1) == big], "weight_decay": 0.1 * big} for big in (1, 0)
    ]
    optimizer = torch.optim.AdamW(groups, 0.05)
    zero = {
        "stage": stage,
        "reduce_bucket_size": 500,
        "sub_group_size": 50,
        "stage3_param_persistence_threshold": 20,
    }
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, **options}
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return deepspeed.initialize(model=net, optimizer=optimizer, lr_scheduler=schedule, config=config)[0]


def train(folder, stage, last, seed, options=HALF):
    """Every rank has the same batch, so the number of ranks does not matter."""
    engine = engine_of(stage, seed, options)
    with bundle.CheckpointManager(folder, incremental=stage == 2) as manager:
        manager.restore(into=(state := {"engine": engine}))
        while engine.global_steps < last:
            for part in range(engine.gradient_accumulation_steps()):
                engine.backward(engine((torch.arange(6)[None] * (engine.global_steps + part + 1)) % 13))
                engine.step()
            manager.save(engine.global_steps, state)
            jobs.is_training.set()
    jobs.is_training.set()
    masters = {
        name: safe_get_full_fp32_param(p) for name, p in engine.module.named_parameters() if p.requires_grad
    }
    output = engine(torch.arange(9)[None]).detach()
    if dist.get_rank() == 0:
        torch.save([masters if stage else engine.module.state_dict(), output], f"{folder}.pt")


def killed():
    for stage in map(int, sys.argv[2:]):
        jobs.launch(2, train, f"straight{stage}", stage, 12, 0)
        jobs.launch(2, train, f"broken{stage}", stage, 1, 0)
        for seed in (1, 2):
            jobs.launch(2, train, f"broken{stage}", stage, 12, seed, kill_within=0.15)
        jobs.launch(2, train, f"broken{stage}", stage, 12, 4)
        jobs.expect_equal(f"straight{stage}.pt", f"broken{stage}.pt")
        masters = torch.load(f"straight{stage}.pt")[0]
        saved = bundle.load(f"broken{stage}")["engine"]["module"]
        torch.testing.assert_close({name: saved[name] for name in masters}, masters, atol=0, rtol=0)


def moved():
    jobs.launch(2, train, "straight", 2, 8, 0, {})
    for ranks, stage, last in ((2, 3, 2), (3, 1, 4), (1, 2, 6), (3, 3, 8)):
        jobs.launch(ranks, train, "moved", stage, last, last - 2, {})
    jobs.expect_equal("straight.pt", "moved.pt", 1e-4)


def settings():
    scaled = {"fp16": {"enabled": True, "initial_scale_power": 19, "loss_scale_window": 2, "hysteresis": 1}}
    summed = HALF | {"data_types": {"grad_accum_dtype": "fp32"}, "gradient_accumulation_steps": 2}
    for name, (stage, options) in enumerate([(2, scaled), (1, summed), (0, {})]):
        jobs.launch(2, train, f"straight{name}", stage, 12, 0, options)
        jobs.launch(2, train, f"broken{name}", stage, 7, 0, options)
        jobs.launch(2, train, f"broken{name}", stage, 12, 1, options)
        jobs.expect_equal(f"straight{name}.pt", f"broken{name}.pt")


def accelerated(folder, last, seed):
    jobs.as_if_on_gpus()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    torch.manual_seed(seed)
    plugin = accelerate.DeepSpeedPlugin(zero_stage=3, gradient_accumulation_steps=2)
    stateful = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = accelerate.Accelerator(
        deepspeed_plugin=plugin, dataloader_config=stateful, gradient_accumulation_steps=2
    )
    net = Net()
    optimizer = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], 0.05)
    rows = torch.utils.data.DataLoader(torch.arange(192).view(32, 6) ** 2 % 13)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    engine, optimizer, rows, schedule = accelerator.prepare(net, optimizer, rows, schedule)
    with bundle.CheckpointManager(folder) as manager:
        manager.restore(into=(state := {"accelerator": accelerator}))
        for batch in rows:
            with accelerator.accumulate(engine):
                accelerator.backward(engine(batch))
                optimizer.step(), schedule.step(), optimizer.zero_grad()
            if (
                accelerator.sync_gradients
                and manager.save(engine.global_steps, state)
                and engine.global_steps == last
            ):
                break
    torch.save(engine(torch.arange(9)[None]).detach(), f"{folder}{dist.get_rank()}.pt")


def inside_an_accelerator():
    for folder, last, seed in (("straight", 6, 0), ("broken", 3, 0), ("broken", 6, 1)):
        jobs.launch(2, accelerated, folder, last, seed)
    jobs.expect_equal("straight0.pt", "broken0.pt")
    assert bundle.CheckpointManager("broken").steps() == [4, 5, 6]


def refusals():
    engine = engine_of(2, 0, HALF | {"gradient_accumulation_steps": 2})
    engine.backward(engine(torch.arange(4)[None])), engine.step()
    with bundle.CheckpointManager("refused") as manager:
        for state, text in (
            (engine, "inside a gradient"),
            (engine.optimizer, "saved with its engine"),
            (engine_of(0, 0), "save_checkpoint"),
        ):
            with pytest.raises(bundle.UnsupportedError, match=text):
                manager.save(1, {"state": state})
        assert manager.steps() == []


def with_a_new_layer():
    (net := Net()).head = torch.nn.Linear(3, 3)
    state = {"engine": engine_of(3, 1, net=net)}
    with bundle.CheckpointManager("run") as manager, pytest.warns(bundle.Notice, match="damaged step 3"):
        with pytest.raises(bundle.MismatchError, match="fresh="):
            manager.restore(into=state)
        assert (
            manager.restore(into=state, fresh="engine/module/head.*").step
            == state["engine"].global_steps
            == 2
        )


def troubles():
    jobs.launch(2, refusals)
    jobs.launch(2, train, "run", 1, 3, 0)
    flip(Path("run/ckpt-3.data-00001-of-00003"), 2)
    jobs.launch(2, with_a_new_layer)


def frozen_and_thawed():
    for stage in (2, 3):
        wanted = None
        for number, is_frozen in enumerate((False, True, False)):
            net = tiny("llama", number)
            net.lm_head.weight.requires_grad_(not is_frozen)
            engine, tokens = engine_of(stage, 0, net=net), torch.arange(9)[None]
            with bundle.CheckpointManager(f"thawing{stage}") as manager:
                if manager.restore(into=(state := {"engine": engine})):
                    assert torch.equal(engine(tokens).logits, wanted)
                engine.backward(engine(tokens, labels=tokens).loss), engine.step()
                manager.save(engine.global_steps, state)
            with torch.no_grad():
                wanted = engine(tokens).logits


def exports():
    for stage in (2, 3):
        engine = engine_of(stage, 0, {}, model := tiny("llama", tie_word_embeddings=True))
        bundle.save(f"exported{stage}/", model)
        dist.barrier()
        assert torch.equal(logits(pretrained(f"exported{stage}")), engine(torch.arange(12)[None]).logits)
        with pytest.raises(bundle.MismatchError, match="engine"):
            bundle.load(f"exported{stage}", into=model)
    with pytest.raises(bundle.UnsupportedError, match="engine"):
        bundle.save("empty", {"model": model})
    sys.modules["bundle._models.pretrained"]._MOST_WAITED = 0.2
    if dist.get_rank() == 0:
        with pytest.raises(bundle.BundleError, match="every rank calls"):
            bundle.save("exported3/", model)
    dist.barrier()
    assert bundle.ops.diff("exported2", "exported3").equal


def changed_and_exported():
    jobs.launch(2, frozen_and_thawed)
    jobs.launch(2, exports)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
