"""Runs that TensorFlow, Keras, Lightning and the Trainer wrote."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle import CheckpointManager
from tests.support.oracles import need
from tests.support.samples import files, flip

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize("seed", range(4))
def test_a_folder_passes_between_the_two_managers(here, tf, seed):
    rng, step, milestones = random.Random(seed), 0, set()
    for turn in range(seed, seed + 8):
        weight = tf.Variable(0.0)
        if turn % 2:
            checkpoint = tf.train.Checkpoint(w=weight)
            manager = tf.train.CheckpointManager(checkpoint, "run", max_to_keep=2)
            checkpoint.restore(manager.latest_checkpoint).expect_partial()
        else:
            manager = CheckpointManager("run", max_to_keep=2, keep_every=10, object_graph=True)
            manager.restore(into={"w": weight})
        assert weight.numpy() == step
        before = set(CheckpointManager("run").steps())
        for _ in range(rng.randint(2, 4)):
            weight.assign(step := step + rng.choice([1, 5]))
            manager.save(step) if turn % 2 else manager.save(step, {"w": weight})
            if not turn % 2 and step % 10 == 0:
                milestones.add(step)
        turn % 2 or manager.close()
        present = CheckpointManager("run").steps()
        assert tf.train.latest_checkpoint("run").endswith(f"ckpt-{step}")
        assert milestones <= set(present) and len(set(present) - before - milestones) <= 2
        assert len(set(present) - milestones) <= (2 if turn % 2 else 4)
        assert bundle.ops.verify("run").ok


def test_an_earlier_step_that_is_named_as_the_latest_by_hand(here):
    with CheckpointManager("run") as manager:
        for step in (1, 2, 3):
            manager.save(step, {"w": np.full(2, step)})
    file = Path("run/checkpoint")
    file.write_text(file.read_text().replace('path: "ckpt-3"', 'path: "ckpt-1"'))
    assert CheckpointManager("run").restore().step == bundle.load("run")["w"][0] == 1


def numbers(cli, folder):
    return [row["step"] for row in json.loads(cli("steps", folder, "--json").stdout)["steps"]]


def looked_after(cli, folder, steps, left):
    """Each verb, on a run whose first step is the best if any is."""
    assert numbers(cli, folder) == CheckpointManager(folder).steps() == steps
    assert list(CheckpointManager(folder).follow(timeout=0)) == steps
    cli("cp", folder, "copy"), cli("verify", "copy", "--recursive", "--finite")
    assert "copied 0 steps" in cli("cp", folder, "copy").stdout
    assert files("copy").items() <= files(folder).items() and numbers(cli, "copy") == steps
    cli("prune", "copy", "--keep", 1)
    assert numbers(cli, "copy") == left
    cli("rm", folder, steps[-1])
    assert numbers(cli, folder) == steps[:-1]


@pytest.mark.parametrize("pattern", ["cp-{epoch:04d}.weights.h5", "model.{epoch:02d}-{loss:.2f}.keras"])
def test_keras_numbered_files(here, cli, tf, pattern):
    keras = need("keras")

    def built():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        model.compile(keras.optimizers.Adam(), "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    saving = keras.callbacks.ModelCheckpoint(f"run/{pattern}", save_weights_only=pattern.endswith("h5"))
    (model := built()).fit(np.ones((4, 3)), np.ones((4, 2)), epochs=3, callbacks=[saving], verbose=0)
    assert CheckpointManager("run").restore(into=(other := built())).step == 3
    assert all(map(np.array_equal, other.get_weights(), model.get_weights()))
    looked_after(cli, "run", [1, 2, 3], [3])


def test_lightnings_numbered_files(here, cli, torch):
    lightning = need("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            self.log("worse", float(self.global_step))
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    saving = lightning.pytorch.callbacks.ModelCheckpoint("run", monitor="worse", save_top_k=3, save_last=True)
    trainer = lightning.Trainer(max_epochs=3, callbacks=[saving], logger=False, enable_progress_bar=False)
    trainer.fit(task := Task(), torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=2))
    found = CheckpointManager("run").restore()
    assert found.step == 6 and found.state["state_dict"]["layer.bias"] == task.layer.bias
    shutil.copy("run/epoch=0-step=2.ckpt", "run/last.ckpt")  # As after a kill between the two writes.
    assert bundle.load("run")["global_step"] == 6
    looked_after(cli, "run", [2, 4, 6], [2, 6])


@pytest.mark.parametrize("is_stock", [True, False])
def test_a_trainers_steps(here, cli, is_stock):
    transformers, runs = need("transformers"), need("accelerate") and need("tests.training.trainers")
    best = runs.BEST | {"save_total_limit": None, "metric_for_best_model": "eval_epoch"}
    trainer = runs.trainer("run", transformers.Trainer if is_stock else runs.Ours, max_steps=6, **best)
    trainer.compute_metrics = lambda _: {"epoch": trainer.state.global_step}
    trainer.args.greater_is_better = False
    trainer.train()
    found = CheckpointManager("run").restore()
    assert found.step == 6 and "transformer.wte.weight" in found.state
    shutil.copytree("run", "broken"), flip("broken/checkpoint-6/optimizer.pt", 20_000)
    assert "step 6 is damaged" in cli("cp", "broken", "rescued", exits=1).stderr
    assert sorted(os.listdir("rescued")) == ["checkpoint-2", "checkpoint-4"]
    looked_after(cli, "run", [2, 4, 6], [2, 6])
