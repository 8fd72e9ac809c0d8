"""Rules files."""

import json
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle import ops
from tests.support import pages
from tests.support.oracles import ROOT, need
from tests.support.samples import assert_same


@pytest.mark.parametrize("seed", range(12))
def test_rules_do_what_numpy_does_and_reverse(here, monkeypatch, seed):
    monkeypatch.setattr("bundle._core.window._SLAB_SIZE", 40_000)
    rng = np.random.default_rng(seed)
    shape = rng.permutation([60, 42, 36])[: 2 + seed % 2] * (1 if seed % 2 else 7)
    order, axis = rng.permutation(len(shape)).tolist(), int(rng.integers(-len(shape), len(shape)))
    given = {key: rng.random(shape, np.float32) for key in ("l.1/q", "l.1/k", "qkv", "one")}
    turned = {key: array.transpose(order) for key, array in given.items()}
    sizes = [5, turned["qkv"].shape[axis] - 5]
    rules = [
        {"from": ["l{n}/q", "l{n}/k"], "to": "b{n}", "transpose": order, "axis": axis},
        {"from": "qkv", "to": ["q", "kv"], "transpose": order, "axis": axis, "sizes": sizes},
        {"from": "one", "to": "T", "transpose": True},
        {"from": "step", "to": None},
        {"from": "{rest}", "to": "{rest}"},
    ]
    expected = dict(zip(("q", "kv"), np.split(turned["qkv"], [5], axis), strict=True))
    expected |= {
        "b.1": np.concatenate([turned["l.1/q"], turned["l.1/k"]], axis),
        "T": given["one"].T,
        "epoch": 3,
    }
    bundle.save("in", given | {"step": 1, "epoch": 3})
    bundle.save("out", view := ops.translate("in", rules))
    assert_same([bundle.load("out"), bundle.load(view)], [expected, expected])
    bundle.save("back", ops.translate("out", rules, reverse=True))
    assert_same(bundle.load("back"), given | {"epoch": 3})


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("{from: w, to: x, transpose: }", "rule 2: .*not None"),
        ("{from: w, to: x, transposed: true}", "rule 2: .*nearest is 'transpose'"),
        ("{from: w}", "rule 2: .*`to: null`"),
        ("{from: {w}, to: x}", "rule 2: .*quotes"),
        ("{from: w{n}, to: x}", "line 2: .*quotes"),
        ("{from: w, to: x, to: y}", "line 2: 'to' is given twice"),
        ("{from: 'w{n}', to: x}", "rule 2: .*same blanks"),
        ("{from: w, to: x, transpose: [0, 2, 1]}", "rule 2: .*'w' has 2"),
        ("{from: w, to: [x, y]}", "rule 2: it needs `axis`"),
        ("{from: w, to: [x, y], axis: 1}", "rule 2: .*equal parts"),
        ("{from: w, to: [x, y], axis: 2}", "rule 2: .*no axis 2"),
        ("{from: [w, v], to: x, axis: 0}", "rule 2: .*'v', which .* lacks"),
        ("{from: [w, b], to: x, axis: 0}", "rule 2: .*an earlier rule takes"),
        ("{from: w, to: c}", "rule .: .*name is taken"),
        ("{from: W, to: x}", "(?s)no rule takes 'w'.*rule 2 matches nothing"),
        ("{from: W, to: x}\n- {from: '{a}', to: '{a}'}", "rule 2: it matches nothing"),
        ("&a [*a]", "aliases"),
        ("!!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_wrong_rule_is_named(here, rule, message):
    Path("r.yaml").write_text(f"- {{from: b, to: c}}\n- {rule}\n")
    with pytest.raises(ValueError, match=message):
        ops.translate({"w": np.ones((2, 3)), "b": np.ones(3)}, "r.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command(here, cli, encoding):
    Path("r.yaml").write_text("- from: [é, b]\n  to: both\n  axis: 0\n", encoding, newline="\r\n")
    bundle.save("in", {"é": np.ones(2), "b": np.ones(2)}), bundle.save("like.npz", {"both": np.ones(4)})
    shown = cli("convert", "in", "--map", "r.yaml", "--like", "like.npz", "-o", "out", "--dry-run").output
    assert "both  float64  [4]    32 B  é + b" in shown
    assert (
        "c    float64  [2]    16 B  b"
        in cli("convert", "in", "--rename", "b=c", "-o", "out", "--dry-run").output
    )
    refusal = cli("convert", "in", "--map", "r.yaml", "--like", "in", "-o", "out", exits=1).output
    assert (
        "missing: b [2]" in refusal and "unexpected: both [4]" in refusal and not Path("out.index").exists()
    )


def tensorflow_bert(tf, tokens):
    """Builds BERT with Google's variable names, saves it as TensorFlow 1 does, and gives its two outputs."""
    v1, rng = tf.compat.v1, np.random.default_rng(0)

    def variable(name, *shape):
        return v1.get_variable(name, initializer=rng.normal(0, 0.5, shape).astype(np.float32))

    def dense(x, name, size):
        return x @ variable(f"{name}/kernel", x.shape[-1], size) + variable(f"{name}/bias", size)

    def norm(x, name):
        gamma, beta = (variable(f"{name}/LayerNorm/{own}", 8) for own in ("gamma", "beta"))
        return tf.nn.batch_normalization(x, *tf.nn.moments(x, [-1], keepdims=True), beta, gamma, 1e-12)

    with tf.Graph().as_default(), v1.Session() as session:
        words, places, types = (
            variable(f"bert/embeddings/{name}_embeddings", size, 8)
            for name, size in (("word", 20), ("position", len(tokens)), ("token_type", 2))
        )
        x = norm(tf.gather(words, tokens) + places + types[0], "bert/embeddings")
        for layer in (f"bert/encoder/layer_{n}" for n in range(2)):
            q, k, v = (dense(x, f"{layer}/attention/self/{own}", 8) for own in ("query", "key", "value"))
            mixed = tf.nn.softmax(q @ tf.transpose(k) / 8**0.5) @ v
            x = norm(x + dense(mixed, f"{layer}/attention/output/dense", 8), f"{layer}/attention/output")
            inner = tf.nn.gelu(dense(x, f"{layer}/intermediate/dense", 12))
            x = norm(x + dense(inner, f"{layer}/output/dense", 8), f"{layer}/output")
        hidden = norm(tf.nn.gelu(dense(x, "cls/predictions/transform/dense", 8)), "cls/predictions/transform")
        pooled, head = tf.tanh(dense(x[:1], "bert/pooler/dense", 8)), "cls/seq_relationship/output"
        outputs = (
            hidden @ tf.transpose(words) + variable("cls/predictions/output_bias", 20),
            pooled @ tf.transpose(variable(f"{head}_weights", 2, 8)) + variable(f"{head}_bias", 2),
        )
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, "./bert_model.ckpt")
        return session.run(outputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_manual(tf, torch, here, request):
    tokens = [3, 1, 4, 15, 9]
    expected = tensorflow_bert(tf, tokens)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 1}
    Path("bert_config.json").write_text(json.dumps({"vocab_size": 20, "max_position_embeddings": 5, **sizes}))
    old = [
        {"kernel": tf.Variable(tf.random.normal(shape, seed=1)), "bias": tf.Variable(tf.ones(shape[1:]))}
        for shape in ((4, 3), (3, 1))
    ]
    layers = {f"layer_with_weights-{at}": tf.train.Checkpoint(**own) for at, own in enumerate(old)}
    tf.train.Checkpoint(**layers).write("keras2/weights")

    names = pages.run(ROOT / "docs" / "translating.md", request)
    model, report = need("transformers").BertForPreTraining.from_pretrained("bert", output_loading_info=True)
    assert not any(report.values())
    for found, wanted in zip(model(torch.tensor([tokens])).values(), expected, strict=True):
        np.testing.assert_allclose(found.detach().squeeze(), wanted.squeeze(), atol=1e-4)
    for suffix in (".index", ".data-00000-of-00001"):
        assert Path(f"back.ckpt{suffix}").read_bytes() == Path(f"bert_model.ckpt{suffix}").read_bytes()
    assert_same(names["model"].get_weights(), [variable.numpy() for own in old for variable in own.values()])
