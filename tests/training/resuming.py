"""Loops that hand over their own objects: `resuming.py NAME FOLDER...`, a run in each folder.

Each step's loss goes to the file FOLDER.losses. The first run in the folder "broken" is killed in mid-epoch.
"""

import itertools
import os
import signal
import sys

import numpy as np

import bundle

STEPS, FATAL_STEP = 14, int(os.environ.get("FATAL_STEP", 8))
DATA = np.random.default_rng(0).random((20, 8), np.float32)  # Five batches to an epoch.


def log(folder, step, loss):
    if folder == "broken" and step == FATAL_STEP and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    with open(f"{folder}.losses", "a") as file:
        print(step, float(loss).hex(), file=file)


def torch_model():
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(), torch.nn.Linear(16, 1)
    return torch.nn.Sequential(*layers)


def torch_loader():
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(torch.from_numpy(DATA), batch_size=4, shuffle=True)


def torch_loop(folder, prepare=lambda *parts: parts, make_loader=torch_loader):
    import torch

    model = torch_model()
    np.random.seed(0)
    model, optimizer, loader = prepare(model, torch.optim.AdamW(model.parameters()), make_loader())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=STEPS + 1)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    state |= {"data": bundle.PerRank(loader), "random": bundle.RandomStates()}
    with bundle.CheckpointManager(folder, incremental=True) as manager:
        step = found.step if (found := manager.restore(into=state)) else 0
        while step < STEPS:
            for batch in loader:
                optimizer.zero_grad()
                loss = model(batch + np.random.rand()).square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer), scaler.update(), schedule.step()
                log(folder, step := step + 1, loss.item())
                manager.save(step, state)
                manager.wait()  # So that the test chooses the step that is resumed.
                if step == STEPS:
                    break


def accelerate_loop(folder):
    import torch
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(
        cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)
    )
    torch_loop(
        folder,
        accelerator.prepare,
        lambda: torch.utils.data.DataLoader(torch.from_numpy(DATA), 4, shuffle=True),
    )


def lightning_loop(folder):
    import lightning
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch_model()

        def training_step(self, batch):
            torch.manual_seed(self.global_step)  # Lightning's checkpoints hold no random state.
            loss = self.net(batch).square().mean()
            log(folder, self.global_step + 1, loss.item())
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3), "interval": "step"}
            ]

    keeping = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, monitor="loss", save_top_k=2, save_last=True, every_n_train_steps=1
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_steps=STEPS,
        plugins=[bundle.lightning.CheckpointIO()],
        callbacks=[keeping],
        accelerator="cpu",
        **quiet,
    )
    trainer.fit(Task(), StatefulDataLoader(torch.from_numpy(DATA), batch_size=4), ckpt_path="last")
    assert len([name for name in os.listdir(folder) if name.endswith(".ckpt")]) == 3


def jax_loop(folder, state, train):
    with bundle.CheckpointManager(folder) as manager:
        if found := manager.restore(into=state):
            state = found.state
        for step in range(found.step + 1 if found else 1, STEPS + 1):
            state, loss = train(state, DATA.reshape(5, 4, 8)[step % 5])
            log(folder, step, loss)
            manager.save(step, state)


def flax_loop(folder):
    import jax
    import optax
    from flax import linen
    from flax.training.train_state import TrainState

    net, key = linen.Dense(3), jax.random.key(0)
    params = net.init(key, DATA)

    @jax.jit
    def train(state, batch):
        noise = jax.random.normal(jax.random.fold_in(key, state.step), batch.shape)
        loss, grads = jax.value_and_grad(lambda p: (state.apply_fn(p, batch + noise) ** 2).mean())(
            state.params
        )
        return state.apply_gradients(grads=grads), loss

    jax_loop(folder, TrainState.create(apply_fn=net.apply, params=params, tx=optax.adamw(0.1)), train)


def nnx_loop(folder):
    import optax
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(8, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )
    objects = model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def train(state, batch):
        nnx.update(objects, state)
        loss, grads = nnx.value_and_grad(lambda net: (net(batch) ** 2).mean())(model)
        objects[1].update(model, grads)
        return nnx.state(objects), loss

    jax_loop(folder, nnx.state(objects), train)


def equinox_loop(folder):
    import equinox
    import jax
    import optax

    model, adam = equinox.nn.MLP(8, 1, 4, 1, key=jax.random.key(0)), optax.adam(0.1)

    @equinox.filter_jit
    def train(state, batch):
        loss, grads = equinox.filter_value_and_grad(lambda net: (jax.vmap(net)(batch) ** 2).mean())(state[0])
        updates, moments = adam.update(grads, state[1])
        return (equinox.apply_updates(state[0], updates), moments), loss

    jax_loop(folder, (model, adam.init(equinox.filter(model, equinox.is_array))), train)


def keras_model():
    import keras

    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((8,)), keras.layers.Dense(8), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(0.1), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def tensorflow_loop(folder):
    import tensorflow as tf

    model = keras_model()
    batches = iter(tf.data.Dataset.from_tensor_slices(DATA).shuffle(20, seed=1).batch(4).repeat())
    state = {"model": model, "data": batches}
    with bundle.CheckpointManager(folder, object_graph=True) as manager:
        found = manager.restore(into=state)
        for step in range(found.step + 1 if found else 1, STEPS + 1):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(next(batches), training=True) ** 2)
            model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
            log(folder, step, loss)
            manager.save(step, state)


def fit_loop(folder):
    import keras

    model = keras_model()
    state = {"model": model, "random": bundle.RandomStates()}
    with bundle.CheckpointManager(folder, object_graph=True) as manager:
        found = manager.restore(into=state)
        saving = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, logs: log(folder, next(steps), logs["loss"]),
            on_epoch_end=lambda epoch, logs: manager.save(epoch + 1, state, logs),
        )
        start = found.step if found else 0
        steps = itertools.count(5 * start + 1)
        model.fit(DATA, DATA[:, 0], 4, 3, initial_epoch=start, shuffle=False, callbacks=[saving], verbose=0)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        globals()[f"{sys.argv[1]}_loop"](name)
