"""Hugging Face's Trainer, for tests here and for torchrun. Usage: FOLDER [STEP_TO_DIE_AT]"""

import os
import signal
import sys

import torch
import transformers

import bundle
from tests.support.models import tiny


class Ours(bundle.transformers.TrainerMixin, transformers.Trainer):
    pass


def trainer(folder, cls=Ours, is_peft=False, callbacks=(), mixin=None, **options):
    model = tiny("gpt2")
    if is_peft:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    rows = [
        {"input_ids": row, "labels": row}
        for row in torch.randint(40, (24, 6), generator=torch.manual_seed(1))
    ]
    usual = {"max_steps": 8, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.05}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    args = transformers.TrainingArguments(str(folder), **usual | quiet | options)
    return cls(
        model, args, train_dataset=rows[:20], eval_dataset=rows[20:], callbacks=list(callbacks), **mixin or {}
    )


BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "save_total_limit": 1}

if __name__ == "__main__":
    from bundle._training import trainer_steps

    folder, fatal = sys.argv[1], sys.argv[2:]
    commit = trainer_steps.commit
    trainer_steps.commit = lambda staged, step, note: (
        os.kill(os.getpid(), signal.SIGKILL) if fatal == [step.name] else commit(staged, step, note)
    )
    running = trainer(folder, transformers.Trainer if folder == "stock" else Ours, **BEST)
    running.train(resume_from_checkpoint=folder != "stock" and not fatal)
    torch.save(running.model.state_dict(), f"{folder}-{running.args.process_index}.pt")
    torch.distributed.destroy_process_group()
