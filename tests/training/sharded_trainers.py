"""The Trainer on two CPU ranks, under a strategy that shards the model. Usage: STRATEGY"""

import os
import shutil
import sys
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import torch
import torch.distributed as dist
import transformers

import bundle
from tests.support.models import tiny
from tests.training import jobs
from tests.training.trainers import Ours

STRATEGY = sys.argv[1]


class Beginning(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        jobs.is_training.set()

    on_train_end = on_step_end


def strategy():
    jobs.as_if_on_gpus()
    if STRATEGY.startswith("zero"):
        import deepspeed

        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would run a compiler.
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        zero = {"stage": int(STRATEGY[-1]), "stage3_gather_16bit_weights_on_model_save": True}
        return {"deepspeed": {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero}}
    if STRATEGY == "tensor":
        return {"save_only_model": True}  # The stock Trainer saves no more of such a model.
    return {
        "fsdp": True,
        "fsdp_config": {"version": 2, "state_dict_type": STRATEGY, "cpu_ram_efficient_loading": False},
    }


def train(folder, cls, resume, seed=0, **mixin):
    usual = {"max_steps": 10, "save_steps": 1, "save_total_limit": 2, "per_device_train_batch_size": 2}
    quiet = {"report_to": "none", "disable_tqdm": True, "optim": "adamw_torch", "logging_steps": 1}
    args = transformers.TrainingArguments(folder, learning_rate=0.05, **usual, **quiet, **strategy())
    model = tiny("llama", seed)
    if STRATEGY == "tensor":
        model = transformers.AutoModelForCausalLM.from_pretrained(
            f"start{seed}", distributed_config=transformers.distributed.DistributedConfig(tp_size=2)
        )
    rows = [
        {"input_ids": row, "labels": row}
        for row in torch.randint(40, (48, 6), generator=torch.manual_seed(1))
    ]
    trainer = cls(model, args, train_dataset=rows, callbacks=[Beginning()], **mixin)
    assert trainer.args.world_size == 2 and trainer.is_fsdp_enabled == STRATEGY.endswith("DICT")
    trainer.train(resume_from_checkpoint=resume)
    trainer.model.eval()
    with torch.no_grad():
        output = trainer.model_wrapped(torch.arange(12)[None]).logits
    if dist.get_rank() == 0:
        torch.save(output, f"{folder}.pt")


def mirrored(resume, seed):
    train("broken", Ours, resume, seed, mirror="mirror")


def names_in(folder):
    return {
        path.relative_to(folder)
        for path in Path(folder).rglob("*")
        if path.name != "tensorbundle.checksums.json"
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    for number in range(2):
        tiny("llama", number).save_pretrained(f"start{number}")
    jobs.launch(2, train, "stock", transformers.Trainer, False)
    jobs.launch(2, train, "ours", Ours, False)
    jobs.expect_equal("stock.pt", "ours.pt")
    assert names_in("ours") == names_in("stock") and bundle.ops.verify("ours").ok
    if STRATEGY == "tensor":
        sys.exit(not bundle.ops.diff("ours/checkpoint-10", "stock/checkpoint-10").equal)
    assert any(key.endswith("lm_head.weight") for key in bundle.open("ours"))
    if STRATEGY == "SHARDED_STATE_DICT":
        assert bundle.ops.verify("ours/checkpoint-10").tensors > 3 * len(tiny("llama").state_dict())
    jobs.launch(2, train, "stock", transformers.Trainer, "ours/checkpoint-9", 1)
    jobs.expect_equal("stock.pt", "ours.pt")
    while not any(Path("mirror").glob("checkpoint-*")):
        shutil.rmtree("broken", ignore_errors=True), shutil.rmtree("mirror", ignore_errors=True)
        jobs.launch(2, mirrored, False, 0, kill_within=1)
    for wipes in (False, True):
        jobs.launch(2, mirrored, True, 1, kill_within=0.4)
        if wipes:
            shutil.rmtree("broken")
    jobs.launch(2, mirrored, True, 1)
    jobs.expect_equal("stock.pt", "broken.pt")
    assert bundle.ops.verify("mirror").ok
