import numpy as np
import pytest

import bundle
from bundle._frameworks import convert
from bundle._state.memory import to_array
from tests.support.oracles import need
from tests.support.samples import BUNDLE_DTYPES, assert_same, python, random_array


def test_torch_tensors(torch, here):
    base = torch.randn(4, 6, requires_grad=True)
    state = {
        "grad": base,
        "tied": base,
        "parameter": torch.nn.Parameter(base.detach()),
        "strided": base.T[::2],
        "conj": torch.randn(3, dtype=torch.complex64).conj(),
        "scalar": torch.tensor(3),
        "rng": torch.get_rng_state(),
        **{
            name: base.detach().to(getattr(torch, name)).T
            for name in ("bfloat16", "float8_e4m3fn", "float16")
        },
    }
    bundle.save("m", state)
    assert_same(bundle.load("m"), state)
    assert bundle.load("m", framework="numpy")["bfloat16"].dtype.name == "bfloat16"
    assert to_array("", state["bfloat16"])[1].ctypes.data == state["bfloat16"].data_ptr()


def test_adam_resumes_with_no_template(torch, here):
    def make():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout())
        optimizer = torch.optim.Adam(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])

    def step(model, optimizer, scheduler):
        optimizer.zero_grad()
        model(torch.randn(5, 3)).square().sum().backward()
        optimizer.step()
        scheduler.step()
        return [part.state_dict() for part in (model, optimizer, scheduler)]

    first, second = make(), make()
    for _ in range(3):
        states = step(*first)
    bundle.save("m", [states, torch.get_rng_state()])
    expected = step(*first)
    states, rng = bundle.load("m")
    assert states[0]._metadata == expected[0]._metadata
    for part, state in zip(second, states, strict=True):
        part.load_state_dict(state)
    torch.set_rng_state(rng)
    assert_same(step(*second), expected)


@pytest.mark.usefixtures("either_size")
def test_into_a_torch_model(torch, here):
    source, target = (torch.nn.Linear(3, 2).bfloat16() for _ in range(2))
    bundle.save("m", source.state_dict())
    bundle.load("m", into=dict(target.named_parameters()))
    assert_same(target.state_dict(), source.state_dict())


def test_without_the_framework_leaves_come_back_as_numpy(torch, jax, here):
    bundle.save("m", {"t": torch.ones(2).bfloat16(), "j": jax.numpy.ones(2)})
    script = """
import sys
sys.modules.update(torch=None, jax=None)
import bundle
print([(type(v).__name__, v.dtype.name) for v in bundle.load("m").values()])
"""
    assert python("-c", script).stdout == "[('ndarray', 'bfloat16'), ('ndarray', 'float32')]\n"


def test_no_framework_is_imported_unless_it_is_needed(here):
    script = """
import sys, numpy, bundle
for name in ("m", "m.pt", "m.safetensors"):
    bundle.save(name, {"a": {"b": numpy.ones(2)}})
    bundle.load(name)
print({"torch", "jax", "tensorflow", "safetensors", "ml_dtypes", "fsspec", "rich"} & set(sys.modules))
"""
    assert python("-c", script).stdout == "set()\n"


@pytest.mark.usefixtures("either_size")
def test_jax_and_optax_state(jax, here):
    optax, jnp = need("optax"), jax.numpy
    params = {"w": jnp.ones((2, 3), jnp.bfloat16), "b": jnp.arange(3.0), "f8": jnp.ones(2, jnp.float8_e5m2)}
    state = {"params": params, "opt": optax.adamw(0.1).init({"b": params["b"]}), "raw": jax.random.PRNGKey(1)}
    bundle.save("m", state | {"key": jax.random.key(7, impl="rbg")})
    loaded = bundle.load("m")
    assert loaded.pop("key") == jax.random.key(7, impl="rbg")
    assert_same(loaded, state)
    template = jax.tree.map(jnp.zeros_like, state) | {"key": jax.random.key(0, impl="rbg")}
    for given in (jax.eval_shape(lambda: template), template):
        filled = bundle.load("m", into=given)
        assert filled.pop("key") == jax.random.key(7, impl="rbg")
        assert jax.tree.structure(filled) == jax.tree.structure(state)
        assert_same(filled, state)


def test_jax_never_narrows_a_dtype(jax, here):
    bundle.save("m", {"wide": np.array([2**40]), "narrow": np.ones(1, np.float32)})
    loaded = bundle.load("m", framework="jax")
    assert isinstance(loaded["narrow"], jax.Array) and loaded["wide"].tolist() == [2**40]


@pytest.mark.usefixtures("either_size")
def test_tensorflow_tensors(tf, here):
    arrays = {
        name: random_array(np.random.default_rng(0), name, (3,))
        for name in BUNDLE_DTYPES
        if name != "variant"
    }
    bundle.save("m", {name: convert(array, "tensorflow") for name, array in arrays.items()})
    assert all(tensor.dtype.name == name for name, tensor in bundle.load("m").items())
    assert_same(bundle.load("m", framework="numpy"), arrays)
    bundle.save("m", {"v": tf.Variable([1.0, 2.0])})
    variable = tf.Variable([0.0, 0.0])
    bundle.load("m", into={"v": variable})
    assert variable.numpy().tolist() == [1, 2]
    assert tf.train.load_checkpoint("m").get_tensor("v/.ATTRIBUTES/VARIABLE_VALUE").tolist() == [1, 2]


def test_tensorflow_restores_our_object_graph_by_attribute_name(tf, here):
    state = {
        "model": {"dense.0": {"kernel": np.ones(2, np.float32)}, "layers": [np.int32(4), np.int32(5)]},
        "step": 7,
        "name": "x",
    }
    bundle.save("m", state, object_graph=True)
    kernel, layers, step = (
        tf.Variable([0.0, 0.0]),
        [tf.Variable(0), tf.Variable(0)],
        tf.Variable(0, dtype=tf.int64),
    )
    model = tf.train.Checkpoint(layers=layers, **{"dense.0": tf.train.Checkpoint(kernel=kernel)})
    tf.train.Checkpoint(model=model, step=step).restore("m").assert_consumed()
    tf.train.Checkpoint(model=model, step=step).read("m").assert_consumed()
    assert [v.numpy().tolist() for v in (kernel, *layers, step)] == [[1, 1], 4, 5, 7]
    assert_same(bundle.load("m"), state)


@pytest.mark.usefixtures("either_size")
def test_keras_variables(tf, here):
    source, target = (tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(2)]) for _ in range(2))
    bundle.save("m", {"weights": source.weights})
    bundle.load("m", into={"weights": target.weights})
    assert_same(target.get_weights(), source.get_weights())
    assert tf.is_tensor(bundle.load("m")["weights"][0])
