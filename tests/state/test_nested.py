import json
import random
import sys
from collections import Counter, OrderedDict, namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bundle
from bundle._state.record import RECORD_KEY
from tests.support.samples import DATA, assert_same, flip, random_array
from tests.support.simulated import Simulated

Point = namedtuple("Point", "x y")
keys = st.one_of(st.text("a/~2.0", max_size=3), st.text(max_size=3), st.integers(-1, 2), st.just(RECORD_KEY))
arrays = st.builds(
    lambda seed, name, shape: random_array(np.random.default_rng(seed), name, shape),
    st.integers(0, 99),
    st.sampled_from(["float32", "bfloat16", "int64", "uint16", "bool"]),
    st.sampled_from([(), (0,), (2, 3)]),
)
plain = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.just(-(2**2000)),
    st.floats(),
    st.text(),
    st.binary(),
    st.just("\udc80"),
)
states = st.recursive(
    plain | arrays | st.just(np.float32(1.5)),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(keys, inner, max_size=4),
        st.builds(Point, inner, inner),
    ),
    max_leaves=12,
)


@pytest.mark.parametrize("name", ["m", "m.pt"])
@given(state=states)
def test_any_tree_round_trips(name, state):
    storage, state = Simulated(), {0: state}
    bundle.save(storage / name, state)
    assert_same(bundle.load(storage / name), state)
    bundle.save(storage / "copy", bundle.open(storage / name))
    assert_same(bundle.load(storage / "copy"), state)


@pytest.mark.parametrize(
    "state", [None, 10**5000, np.ones(2), [], (1, [np.ones(1)])], ids=lambda s: type(s).__name__
)
def test_the_top_need_not_be_a_dict(here, state):
    bundle.save("m", state)
    assert_same(bundle.load("m"), state)


def test_keys_are_readable_and_distinct(here):
    state = {"a": {"b": np.ones(1)}, "a/b": np.zeros(1), "layers": [np.ones(2)], "step": 3}
    bundle.save("m", state)
    assert list(bundle.open("m")) == [RECORD_KEY, "a/b", "a/b~2", "layers/0"]
    assert_same(bundle.load("m"), state)


def test_dict_types_and_order_survive(here):
    bundle.save("m", {"z": OrderedDict(b=1, a=2), "y": Counter({30: 1})})
    assert repr(bundle.load("m")) == repr({"z": OrderedDict(b=1, a=2), "y": Counter({30: 1})})


def test_random_states(here):
    python, legacy, modern = random.Random(1), np.random.RandomState(2), np.random.default_rng(3)
    bundle.save("m", [python.getstate(), legacy.get_state(), modern.bit_generator.state])
    expected = [generator.random() for generator in (python, legacy, modern)]
    first, second, modern.bit_generator.state = bundle.load("m")
    python.setstate(first)
    legacy.set_state(second)
    assert [generator.random() for generator in (python, legacy, modern)] == expected


@pytest.mark.parametrize(
    "value", [{object()}, object(), len, {1.5: 0}, np.array([None]), np.datetime64(0, "s")]
)
def test_anything_else_is_refused_with_its_path(here, value):
    with pytest.raises(TypeError, match=r"\['a'\]\[1\]|'a/1'"):
        bundle.save("m", {"a": [0, value]})
    assert not list(here.iterdir())


@pytest.mark.parametrize("name", ["m", "m.pt"])
def test_cycles_and_deep_nesting_are_refused(here, name):
    cycle, deep = [], np.ones(1)
    cycle.append(cycle)
    with pytest.raises(ValueError, match="contains itself"):
        bundle.save(name, cycle)
    for _ in range(100):
        deep = {"a": deep}
    bundle.save(name, deep)
    assert_same(bundle.load(name), deep)
    with pytest.raises(ValueError, match="deeper than 100"):
        bundle.save(name, [deep])


def test_loading_imports_nothing_that_a_file_names(here):
    tree = {"named_tuple": ["this", "Zen", ["a", "__import__('this')"], [1, 2]]}
    bundle.save("m", {RECORD_KEY: np.array(json.dumps({"version": 1, "tree": tree}))})
    assert tuple(bundle.load("m")) == (1, 2) and "this" not in sys.modules


@pytest.mark.parametrize(
    ("record", "error"),
    [
        ('{"version": 99}', bundle.UnsupportedError),
        ('{"version": 1, "tree": {"tensor": ["absent", "numpy"]}}', bundle.CorruptError),
        ('{"version": 1, "tree": {"pickle": ""}}', bundle.CorruptError),
        ('{"version": 1, "tree": ' + "[" * 100_000, bundle.CorruptError),
    ],
    ids=["newer", "dangling", "unknown", "deep"],
)
def test_a_bad_record_is_refused(here, record, error):
    with bundle.BundleWriter("m") as writer:
        writer.add(RECORD_KEY, record)
    with pytest.raises(error, match="nested"):
        bundle.load("m")
    assert not bundle.ops.verify("m").ok


@pytest.mark.usefixtures("either_size")
def test_into_fills_in_place_and_keeps_the_templates_types(here):
    bundle.save("m", {"point": Point(np.arange(3.0), 5), "history": [1, 2]})
    template = OrderedDict(point=Point(array := np.zeros(3), 0), history=[])
    result = bundle.load("m", into=template)
    assert result is template and type(result["point"]) is Point and result["point"].x is array
    assert_same(result, {"point": Point(np.arange(3.0), 5), "history": [1, 2]})


@pytest.mark.usefixtures("either_size")
def test_into_reports_every_mismatch_and_changes_nothing(here):
    bundle.save("m", dict.fromkeys(["fits", "shape", "dtype", "extra"], np.ones(2)))
    template = {"fits": np.zeros(2), "shape": np.zeros(3), "dtype": np.zeros(2, int), "absent": np.zeros(2)}
    with pytest.raises(bundle.BundleError) as raised:
        bundle.load("m", into=template)
    for line in (
        "unexpected: state['extra']",
        "missing: state['absent']",
        "mismatched: state['shape']",
        "mismatched: state['dtype']",
    ):
        assert line in str(raised.value)
    assert not template["fits"].any()
    with pytest.warns(bundle.Notice, match=r"stay as they were: state\['absent'\]"):
        partial = bundle.load("m", into={key: template[key] for key in ("fits", "absent")}, strict=False)
    assert_same(partial, {"fits": np.ones(2), "absent": np.zeros(2)})


@pytest.mark.usefixtures("either_size")
def test_into_changes_nothing_when_a_tensor_is_damaged(here):
    bundle.save("m", {"a": np.ones(2), "b": np.ones(2)})
    flip("m" + DATA, -1)
    template = {"a": np.zeros(2), "b": np.zeros(2)}
    with pytest.raises(bundle.CorruptError):
        bundle.load("m", into=template)
    assert not template["a"].any()


def test_a_dict_of_a_readers_items_keeps_its_record_true(here):
    bundle.save("m", state := {"a": [np.ones(1)], "b": np.ones(1), "step": 1})
    items = dict(bundle.open("m"))
    bundle.save("m", items)
    del items["b"]
    with pytest.raises(ValueError, match=f"'b'; leave out the key '{RECORD_KEY}'"):
        bundle.save("m", items)
    assert_same(bundle.load("m"), state)


@pytest.mark.usefixtures("either_size")
def test_a_lenient_template_cannot_quietly_load_nothing(here):
    bundle.save("m", {"w": np.ones(1), "moments": {0: np.ones(1)}})
    with pytest.raises(ValueError, match="none of the template's tensors"):
        bundle.load("m", into={"other": np.zeros(1)}, strict=False)
    with pytest.warns(bundle.Notice, match="'moments'.* is empty"):
        bundle.load("m", into={"w": np.zeros(1), "moments": {}}, strict=False)
