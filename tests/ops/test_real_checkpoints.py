"""Checkpoints that frameworks wrote are edited, and the frameworks restore the results."""

import numpy as np
import pytest

import bundle
from bundle import ops
from bundle._state.record import OBJECT_GRAPH_KEY
from tests.support.oracles import need
from tests.support.samples import assert_same

ENDING = "/.ATTRIBUTES/VARIABLE_VALUE"
ONE = np.ones(2, np.float32)


class Tf1:
    def __init__(self, tf, optimizer="AdamOptimizer"):
        self.v1, self.optimizer = tf.compat.v1, optimizer

    def session(self, scope, with_optimizer):
        with self.v1.variable_scope(scope):
            w = self.v1.get_variable("w", (6, 4), partitioner=self.v1.fixed_size_partitioner(2))
            b = self.v1.get_variable("b", (4,))
        if with_optimizer:
            arguments = (0.1, 0.9) if self.optimizer == "MomentumOptimizer" else (0.1,)
            getattr(self.v1.train, self.optimizer)(*arguments).minimize(self.v1.reduce_sum(w.as_tensor() * b))
        return self.v1.Session(), [*w, b]

    def save(self, prefix, value):
        with self.v1.Graph().as_default():
            session, weights = self.session("net", True)
            session.run(self.v1.global_variables_initializer())
            session.run([w.assign(np.full(w.shape, value)) for w in weights])
            self.v1.train.Saver().save(session, prefix)

    def restore(self, prefix, scope="net", with_optimizer=True):
        with self.v1.Graph().as_default():
            session, weights = self.session(scope, with_optimizer)
            self.v1.train.Saver().restore(session, prefix)
            return session.run(weights)


class Tf2:
    """An object checkpoint with slot variables and a table."""

    def __init__(self, tf):
        self.tf = tf

    def build(self):
        tf, net = self.tf, self.tf.Module()
        net.w, net.b = tf.Variable(tf.zeros((6, 4)), name="net/w"), tf.Variable(tf.zeros(4), name="net/b")
        net.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        optimizer = tf.compat.v1.train.AdamOptimizer()
        optimizer.apply_gradients([(tf.ones_like(v), v) for v in (net.w, net.b)])
        return net, optimizer, [net.w, net.b]

    def save(self, prefix, value):
        model, optimizer, weights = self.build()
        for weight in weights:
            weight.assign(np.full(weight.shape, value, np.float32))
        if hasattr(model, "table"):
            model.table.insert(["word"], [5])
        self.tf.train.Checkpoint(model=model, opt=optimizer).write(prefix)

    def restore(self, prefix, scope=None, with_optimizer=True):
        model, optimizer, weights = self.build()
        parts = {"model": model, "opt": optimizer} if with_optimizer else {"model": model}
        self.tf.train.Checkpoint(**parts).read(prefix).assert_consumed()
        assert not hasattr(model, "table") or model.table.lookup(self.tf.constant("word")) == 5
        return [weight.numpy() for weight in weights]


class Keras3(Tf2):
    def build(self):
        keras = self.tf.keras
        keras.backend.clear_session()
        model = keras.Sequential(
            [
                keras.Input((6,)),
                keras.layers.Dense(4),
                keras.layers.BatchNormalization(),
                keras.layers.Dense(2),
            ]
        )
        optimizer = keras.optimizers.Adam()
        optimizer.build(model.trainable_variables)
        return model, optimizer, model.weights


class CompiledKeras3(Keras3):
    def build(self):
        model, optimizer, weights = super().build()
        model.compile(optimizer, "mse")
        return model, optimizer, weights

    def restore(self, prefix, scope=None, with_optimizer=True):
        model, optimizer, weights = self.build()
        status = self.tf.train.Checkpoint(model=model, opt=optimizer).read(prefix).expect_partial()
        if with_optimizer:
            status.assert_consumed()
        return [weight.numpy() for weight in weights]


@pytest.fixture(params=[Tf1, Tf2, Keras3, CompiledKeras3])
def framework(request, tf, here):
    made = request.param(tf)
    made.save("./m", 6)
    return made


def assert_all(weights, value):
    assert weights and all((weight == value).all() for weight in weights)


def test_average(framework, cli):
    framework.save("./a", 1)
    framework.save("./b", 2)
    cli("average", "a", "b", "m", "-o", "out")
    assert_all(framework.restore("./out"), 3)


def test_rename(framework, cli):
    cli("convert", "m", "-o", "out", "--rename", "^(net|model|opt)/=renamed/\\1/")
    assert not any(key.startswith(("net", "model", "opt")) for key in bundle.open("out"))
    assert_all(framework.restore("./out", scope="renamed/net"), 6)


def test_strip(framework, cli):
    cli("convert", "m", "-o", "out", "--strip-optimizer")
    weights = framework.restore("./out", with_optimizer=False)
    assert_all(weights, 6)
    with bundle.open("out") as source:
        floats = [
            source[key] for key in source if source.info(key).dtype == np.float32 and "metric" not in key
        ]
        assert sum(a.size for a in floats) == sum(w.size for w in weights) and not any(
            "opt" in key for key in source
        )


def test_reshard(framework, cli):
    cli("convert", "m", "-o", "out", "--max-shard-size", "40")
    assert any(len(bundle.open("out").info(key).slices) > 2 for key in bundle.open("out"))
    assert_all(framework.restore("./out"), 6)


def test_readable_names(framework, cli):
    cli("convert", "m", "-o", "out", "--readable-names")
    assert_all(framework.restore("./out"), 6)
    cli("convert", "m", "-o", "out.safetensors", "--readable-names", "--strip-optimizer", "--allow-loss")
    keys = list(bundle.open("out.safetensors"))
    assert any(key.endswith(("net/w", "dense/kernel")) for key in keys) and not any(
        "ATTRIBUTES" in key for key in keys
    )


def test_excluding_a_variable_takes_it_out_of_the_graph(tf, here):
    tf.train.Checkpoint(a=tf.Variable(1.0), b=tf.Variable(2.0)).write("./m")
    bundle.save("out", ops.select("m", include="b/*"))
    b = tf.Variable(0.0)
    tf.train.Checkpoint(b=b).read("./out").assert_consumed()
    assert b == 2 and list(bundle.open("out")) == [OBJECT_GRAPH_KEY, "b" + ENDING]
    with pytest.raises(AssertionError):
        tf.train.Checkpoint(a=tf.Variable(0.0), b=b).read("./out").assert_existing_objects_matched()


def test_weights_that_only_the_optimizer_reaches_stay(tf, here):
    model, optimizer, _ = Keras3(tf).build()
    tf.train.Checkpoint(opt=optimizer).write("./m")
    assert len(ops.strip_optimizer("m")) == len(model.trainable_variables) + 1


@pytest.mark.parametrize("name", ["Momentum", "RMSProp", "Adagrad", "Adadelta", "Ftrl", "ProximalAdagrad"])
def test_tf1_optimizers(tf, here, name):
    Tf1(tf, f"{name}Optimizer").save("./m", 1)
    assert list(ops.strip_optimizer("m")) == ["net/b", "net/w"]


def test_tf1_slots_are_told_from_weights():
    slots = ["w/Adam", "w/Adam_1", "w/adam_m", "w_slot_v", "train/w/Momentum", "training/Adam/w/m"]
    weights = ["w", "w/ExponentialMovingAverage", "lonely/Adam", "w/m", "beta1_power/kernel"]
    tensors = dict.fromkeys(slots + weights, ONE) | {"beta1_power": ONE[0], "global_step": np.int64(1)}
    assert list(ops.strip_optimizer(tensors)) == [*weights, "global_step"]


def test_nested_state(torch, jax, here):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    kept = {"generator": model.state_dict(), "weights_of_jax": {"w": ONE}, "step": 3}
    bundle.save("m", kept | {"adam": optimizer.state_dict(), "tx": need("optax").adam(0.1).init({"w": ONE})})
    bundle.save("m", ops.strip_optimizer("m"))
    assert_same(bundle.load("m"), kept)


def test_a_name_counts_only_beside_a_model():
    assert list(ops.strip_optimizer({"model": {"w": ONE}, "optimizer": {"m": ONE}})) == ["model/w"]
    assert len(ops.strip_optimizer({"trainable_variables": [ONE], "optimizer_variables": [ONE]})) == 1
    for state in (
        {"optimizer": {"w": ONE}},
        {"optimizer": {"target": ONE}, "model_state": ONE, "model": ONE},
        {"params": {"model": ONE, "opt": ONE}},
    ):
        with pytest.warns(bundle.Notice, match="no optimizer state"):
            assert ops.diff(ops.strip_optimizer(state), state).equal
