"""Checks that an interrupted `fit` equals an unbroken one. Keras picks its backend as it is imported."""

import sys

import keras
import numpy as np

import bundle


class Interrupt(keras.callbacks.Callback):
    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def on_epoch_begin(self, epoch, logs=None):
        self.now = epoch

    def on_train_batch_end(self, batch, logs=None):
        if (self.now, batch) == (self.epoch, 1):
            raise KeyboardInterrupt


def fit(folder, seed, interrupt_at=None):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(8),
            layers.BatchNormalization(),
            layers.Dropout(0.3),
            layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.Adam(0.05), "mse")
    x, y = np.split(np.random.default_rng(0).normal(size=(48, 5)).astype("float32"), [4], axis=1)
    stopping = keras.callbacks.EarlyStopping(patience=5, min_delta=0.05, restore_best_weights=True)
    plateau = keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=0.05)
    with bundle.CheckpointManager(folder, keep_best=1, best_metric="val_loss") as manager:
        callbacks = [bundle.keras.Checkpoint(manager), stopping, plateau, Interrupt(interrupt_at)]
        try:
            model.fit(x[:32], y[:32], 8, 30, 0, callbacks, validation_data=(x[32:], y[32:]))
        except KeyboardInterrupt:
            return None
        assert "val_loss" in manager.restore("best").metrics
        last = manager.steps()[-1]
    return last, float(model.optimizer.learning_rate), model.get_weights()


if __name__ == "__main__":
    unbroken = fit("unbroken", 1)
    assert 5 < unbroken[0] < 30 and unbroken[1] < 0.04, "the callbacks must have acted"
    assert fit("broken", 1, interrupt_at=2) is None
    assert fit("broken", 2, interrupt_at=unbroken[0] - 2) is None
    np.testing.assert_equal(fit("broken", 3), unbroken)
    np.testing.assert_equal(fit("broken", 4), unbroken)
    sys.stdout.write(f"equal on {keras.backend.backend()}")
