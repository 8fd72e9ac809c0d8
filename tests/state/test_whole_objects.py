"""All of an object's state comes back, or the save raises with its path."""

from dataclasses import dataclass

import numpy as np
import pytest

import bundle
from tests.support.oracles import need
from tests.support.samples import assert_same


def through_a_file(state, template):
    bundle.save("m", state, durable=False)
    return bundle.load("m", into=template)


def test_a_dataclass_keeps_its_other_attributes(here):
    @dataclass
    class Meter:
        decay: float

        def __post_init__(self):
            self.total = np.zeros(1)

    (meter := Meter(0.5)).total += 7
    restored = through_a_file({"meter": meter}, {"meter": Meter(0.0)})["meter"]
    assert (restored.decay, restored.total[0]) == (0.5, 7)


def test_a_containers_own_state_dict_is_used(here):
    class Pool(list):
        cursor = 0

        def state_dict(self):
            return {"cursor": self.cursor}

        def load_state_dict(self, state):
            self.cursor = state["cursor"]

    (pool := Pool()).cursor = 3
    assert through_a_file({"pool": pool}, {"pool": Pool()})["pool"].cursor == 3


def test_an_attribute_that_would_be_lost_is_refused(torch, here):
    (tensor := torch.ones(1)).scale = torch.ones(1)
    (items := type("Items", (dict,), {})()).cursor = 3
    for value in (tensor, items):
        with pytest.raises(TypeError, match=r"deep.*own"):
            bundle.save("m", {"deep": {"own": value}})


def test_lazy_modules_and_compiled_blocks(torch, here):
    (lazy := torch.nn.LazyLinear(2))(torch.ones(3))
    assert_same(
        through_a_file({"m": lazy}, {"m": torch.nn.LazyLinear(2)})["m"].state_dict(), lazy.state_dict()
    )
    plain, block = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.nn.Linear(2, 2)
    through_a_file({"m": torch.nn.Sequential(torch.compile(block, backend="eager"))}, {"m": plain})
    assert_same(plain[0].state_dict(), block.state_dict())


def test_an_optimizers_state_follows_its_parameters_by_name_and_keeps_its_dtype(torch, here):
    def objects(order):
        model = torch.nn.ParameterDict({name: torch.ones(2, dtype=torch.bfloat16) for name in "ab"})
        return {"model": model, "optimizer": torch.optim.SGD([model[name] for name in order], momentum=0.9)}

    state = objects("ab")
    for number, parameter in enumerate(state["model"].values()):
        state["optimizer"].state[parameter]["momentum_buffer"] = torch.full((2,), number + 1.001)
    other = through_a_file(state, objects("ba"))
    for name in "ab":
        assert_same(*(own["optimizer"].state[own["model"][name]] for own in (other, state)))


def test_a_mismatch_changes_nothing_and_carries_every_key(here):
    template = {"fits": np.zeros(1), **{f"net.{n}": np.zeros(1) for n in range(100)}}
    with pytest.raises(bundle.MismatchError, match=r"module\.0") as raised:
        through_a_file({"fits": np.ones(1), **{f"module.{n}": np.ones(1) for n in range(100)}}, template)
    assert len(raised.value.missing) == len(raised.value.unexpected) == 100 and not template["fits"].any()


def test_tensors_of_a_device_with_no_addresses_are_not_taken_for_ties(torch, here):
    need("torch._lazy.ts_backend").init()
    bundle.save(
        "m", {name: torch.full((64, 64), value).to("lazy") for name, value in (("a", 1.0), ("b", 2.0))}
    )
    assert [float(tensor.mean()) for tensor in bundle.load("m").values()] == [1, 2]


def test_nnx_modules_and_templates_from_eval_shape(jax, here):
    nnx = need("flax.nnx")
    saved, other = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in range(2))
    through_a_file({"m": saved}, {"m": other})
    assert_same(other.kernel[...], saved.kernel[...])
    state = {"w": jax.numpy.arange(3.0)}
    assert_same(through_a_file(state, jax.eval_shape(lambda: state)), state)


@pytest.mark.parametrize("mode", ["int", "tf_idf"])
def test_keras_layers_keep_what_they_adapted_to(tf, here, mode):
    layers = need("keras").layers

    def objects(words, numbers):
        text, norm = layers.TextVectorization(5, output_mode=mode), layers.Normalization()
        text.adapt(words), norm.adapt(np.array(numbers, "f")[:, None])
        return {"text": text, "norm": norm}

    state = objects(["a b b", "c c c b"], [1, 5])
    other = through_a_file(state, objects(["x y", "z z"], [0, 1]))
    for name, given in (("text", ["c a z"]), ("norm", np.ones((1, 1), "f"))):
        assert_same(other[name](given).numpy(), state[name](given).numpy())
