import json
import os
import subprocess
import sys

import numpy as np
import pytest

import bundle
from tests.support.oracles import need
from tests.support.samples import (
    BUNDLE_DTYPES,
    DATA,
    assert_same,
    child_environment,
    files,
    flip,
    posix_only,
    python,
    random_array,
)

W = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture
def parts(here):
    for worker, region in enumerate((np.s_[:2, :], np.s_[2:, :3], np.s_[2:, 3:])):
        with bundle.BundleWriter(f"p{worker}") as writer:
            writer.add_slice("w", W.shape, region, W[region])
            writer.add("step", 7)
    return "p0", "p1", "p2"


def test_merge_then_ls(cli, parts):
    cli("merge", *parts, "-o", "m")
    assert cli("ls", "m").stdout.splitlines() == [
        "KEY   DTYPE    SHAPE   SIZE  SLICES",
        "step  int64    []       8 B",
        "w     float32  [4, 6]  96 B       3",
        "2 tensors, 25 elements, 104 B",
    ]
    slices = [[[0, 2], [0, 6]], [[2, 4], [0, 3]], [[2, 4], [3, 6]]]
    listed = json.loads(cli("ls", "m", "--json").stdout)["tensors"]["w"]
    assert listed == {"dtype": "float32", "shape": [4, 6], "nbytes": 96, "slices": slices}


def test_show_draws_the_slices_and_any_gap(cli, parts):
    assert "[2:4, 3:6]" in cli("merge", *parts[:2], "-o", "m", exits=1).stderr
    cli("merge", *parts[:2], "-o", "m", "--allow-missing", "--move")
    assert "  000000\n  000000\n  111...\n  111...\n" in cli("show", "m", "w", exits=1).stdout
    assert "covers [2:4, 3:6]" in cli("verify", "m", exits=1).stdout
    cli("merge", "m", "p2", "-o", "m", "--force")
    assert "  111222\n" in cli("show", "m", "w").stdout


def test_show_counts_and_draws(cli, here):
    finite = np.random.default_rng(0).standard_normal(700_000)
    bundle.save("m", {"w": np.concatenate([finite, [np.nan, np.inf, -np.inf, np.nan, np.nan]])})
    text, found = cli("show", "m", "w").stdout, json.loads(cli("show", "m", "w", "--json").stdout)
    assert "NaN 3  inf 2" in text and "█" * 40 in text
    assert [row["count"] for row in found["histogram"]] == np.histogram(finite, 12)[0].tolist()
    assert [found[name] for name in ("min", "max", "mean", "std")] == pytest.approx(
        [finite.min(), finite.max(), finite.mean(), finite.std()]
    )


@pytest.mark.parametrize("name", BUNDLE_DTYPES)
def test_every_verb_takes_every_dtype_and_shape(cli, here, name):
    for seed in range(2):
        rng = np.random.default_rng(seed)
        bundle.save(
            f"m{seed}",
            {str(shape): random_array(rng, name, shape) for shape in [(), (0, 3), (200,), (5, 9, 9)]},
            durable=False,
        )
    for key in bundle.open("m0"):
        assert cli("show", "m0", key).stdout.startswith(f"{key}: {name} ")
        assert (
            json.loads(cli("show", "m0", key, "--json").stdout, parse_constant=pytest.fail)["dtype"] == name
        )
    assert "(200,)" in cli("diff", "m0", "m1", exits=1).stdout
    assert not json.loads(cli("diff", "m0", "m1", "--json", exits=1).stdout, parse_constant=pytest.fail)[
        "equal"
    ]
    cli("average", "m1", "m0", "-o", "mean", "--weights", "0,1", "--allow-loss")
    cli("diff", "mean", "m0")


def test_verify_goes_through_every_path(cli, parts):
    for name in ("good", "bad"):
        bundle.save(name, {"a": W, "b": W})
    flip("bad" + DATA, 0)
    lines = cli("verify", "absent", "bad", "good", exits=1).stdout.splitlines()
    assert [line for line in lines if not line.startswith(" ")] == [
        "absent: FAILED",
        "bad: FAILED, 1 of 2 tensors bad",
        "good: OK, 2 tensors, 192 B",
    ]
    assert json.loads(cli("verify", "good", "--json").stdout)["good"]["ok"]


def test_diff_draws_what_moved(cli, here):
    bundle.save("a", {"far": W, "near": W, "same": W, "shape": W, "old": W})
    bundle.save("b", {"far": W + 1, "near": W + 0.125, "same": W, "shape": W.T})
    text = cli("diff", "a", "b", exits=1).stdout
    assert (
        "only in a: old" in text and "shape: float32 [4, 6] -> float32 [6, 4]" in text and "same" not in text
    )
    assert [line.count("█") for line in text.splitlines() if line.startswith(("far", "near"))] == [30, 3]
    assert "near" not in cli("diff", "a", "b", "--atol", "0.2", exits=1).stdout


@pytest.mark.parametrize("dest", ["out/m", "out/m.pt", "out/m.safetensors"])
@pytest.mark.parametrize(
    "verb", [("average", "a", "a", "--ema", "0.5"), ("convert", "a"), ("merge", "a")], ids=lambda v: v[0]
)
def test_dry_run_and_force(cli, here, verb, dest):
    bundle.save("a", {"w": W})
    before = files(here)
    assert "would write" in cli(*verb, "-o", dest, "--dry-run").stdout and not os.path.exists("out")
    cli(*verb, "-o", dest)
    assert "--force" in cli(*verb, "-o", dest, exits=1).stderr
    cli(*verb, "-o", dest, "--force")
    assert_same(bundle.load(dest), {"w": W})
    assert before.items() <= files(here).items()


def test_convert_applies_its_edits_in_order(cli, here):
    bundle.save("m", {"enc/w": W, "enc/w/Adam": W, "enc/b=": W[0], "dec/w": W})
    flags = (
        "--strip-optimizer",
        "--include",
        "enc/*",
        "--exclude",
        "*/b=",
        "--rename",
        r"^enc(?=/)=x=",
        "--cast",
        "float16",
    )
    cli("convert", "m", "-o", "m", "--force", *flags, "--max-shard-size", "0.024 kB", "--split-any-dtype")
    assert_same(bundle.load("m"), {"x=/w": W.astype(np.float16)})
    assert len(bundle.open("m").info("x=/w").slices) == 2


@pytest.mark.parametrize(
    ("arguments", "exits", "message"),
    [
        ("ls absent", 1, "No checkpoint at"),
        ("show m ww", 1, "the nearest: 'w'"),
        ("convert m -o m.index/x", 1, "m.index"),
        ("convert m -o x --include z", 2, "matches nothing"),
        ("convert m -o x --cast int8", 2, "cannot cast"),
        ("convert m -o x --rename w", 2, "OLD=NEW"),
        ("convert m -o x --max-shard-size lots", 2, "not a size"),
        ("convert m -o x.pt --max-shard-size 1GB", 2, "single file"),
        ("convert m -o x/.", 2, "names a folder"),
        ("average m m -o x --weights 1", 2, "1 weights for 2"),
        ("ls nosuch://x", 2, "nosuch"),
        ("frobnicate", 2, "No such command"),
    ],
)
def test_a_failure_is_one_message(cli, here, arguments, exits, message):
    bundle.save("m", {"w": W})
    assert message in cli(*arguments.split(), exits=exits).stderr and len(os.listdir()) == 2


def test_a_files_text_does_not_act_on_the_terminal(cli, here):
    key = "\x1b]0;x\x07\r\n\x9b\u202e[bold]"
    bundle.save("a", {key: np.array([key]), key + "2": W, key + "3": key})
    bundle.save("b", {key: np.array(["b"]), key + "4": W, key + "3": 1})
    bundle.save("bad", {key: W})
    flip("bad" + DATA, 0)
    for arguments, exits in (
        (["ls", "a"], 0),
        (["ls", "a", "--json"], 0),
        (["show", "a", key], 0),
        (["show", "a", key + "x"], 1),
        (["diff", "a", "b"], 1),
        (["verify", "bad"], 1),
        (["convert", "a", "-o", "c.pt", "--allow-loss", "--dry-run"], 0),
    ):
        output = cli(*arguments, exits=exits).output
        assert "[bold]" in output and output.replace("\n", "").isprintable() and "\n\\x9b" not in output


def test_a_closed_pipe_is_quiet_and_any_encoding_will_do(here):
    bundle.save("m", {f"模型{n}": W for n in range(5000)})
    command, environment = (
        [sys.executable, "-m", "bundle"],
        child_environment() | {"PYTHONIOENCODING": "ascii"},
    )
    with subprocess.Popen(
        [*command, "ls", "m"], env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout.readline().startswith(b"KEY")
        process.stdout.close()
        assert process.stderr.read() == b""
    assert b"####" in subprocess.check_output([*command, "show", "m", "模型1"], env=environment)


@posix_only
def test_progress_shows_only_on_a_terminal(here):
    bundle.save("m", {"w": W})
    assert python("-m", "bundle", "convert", "m", "-o", "a").stderr == ""
    reading, terminal = os.openpty()
    need("termios").tcsetwinsize(terminal, (24, 80))
    environment = child_environment() | {"TERM": "xterm"}
    subprocess.run(
        [sys.executable, "-m", "bundle", "convert", "m", "-o", "b"],
        env=environment,
        stderr=terminal,
        check=True,
    )
    drawn = os.read(reading, 1 << 16)
    for descriptor in (reading, terminal):
        os.close(descriptor)
    assert b"writing" in drawn and b"/96.0" in drawn


def test_what_a_shell_pattern_or_a_folder_stands_for_is_said(cli, here):
    bundle.save("d/m-9", {"w": W * 0})
    bundle.save("d/m-10", {"w": W * 2}, max_shard_size=24)
    notes = cli("average", *sorted(here.glob("d/*")), "-o", "mean").stderr
    assert "count once" in notes
    assert_same(bundle.load("mean"), {"w": W})
    assert "sorted as text" in cli("average", "d/m-10", "d/m-9", "--ema", 0.9, "-o", "ema", exits=1).stderr
    assert "--last" in cli("average", "d", "-o", "one", exits=2).stderr
    assert all(name in cli("verify", "d").stdout for name in ("m-9", "m-10"))


def test_diff_shows_how_far_each_layer_moved(here, cli):
    rng = np.random.default_rng(0)
    before = {
        f"layers.{n}.{part}": rng.normal(size=300_000 if n == 2 else 9) for n in (1, 2, 10) for part in "ab"
    }
    after = {
        key: value + rng.normal(size=value.shape) * int(key.split(".")[1]) for key, value in before.items()
    }
    bundle.save("a", before), bundle.save("b", after)
    for flags, field in (((), "tensors"), (("--depth", 2), "groups")):
        for name, found in json.loads(cli("diff", "a", "b", "--json", *flags, exits=1).stdout)[field].items():
            x, y = (
                np.concatenate([v for k, v in own.items() if f"{k}.".startswith(f"{name}.")])
                for own in (before, after)
            )
            assert found["distance"] == pytest.approx(np.linalg.norm(x - y) / np.linalg.norm(x))
            assert found["cosine"] == pytest.approx(x @ y / np.linalg.norm(x) / np.linalg.norm(y))
    for flags, order in (((), [1, 2, 10]), (("--sort",), [10, 2, 1])):
        lines = cli("diff", "a", "b", "--depth", 2, *flags, exits=1).stdout.splitlines()[1:-1]
        assert [line.split()[0] for line in lines] == [f"layers.{n}" for n in order]
        assert len({len(line.split()[-1]) for line in lines}) == 3


def test_ls_gives_statistics(here, cli):
    large = np.full(3_000_000, -2, np.float32)
    bundle.save(
        "m", {"w": np.array([3, -4, np.nan, np.inf]), "large": large, "text": np.array([b"a"], object)}
    )
    rows = {line.split()[0]: line.split() for line in cli("ls", "m", "--stats").stdout.splitlines()}
    assert rows["w"][-3:] == ["3.536", "4", "2"] and rows["large"][-3:] == ["2", "2", "0"]


def test_no_verb_imports_a_framework(torch, here):
    torch.save({"w": torch.ones(3, 3)}, "m.pt")
    script = """
import sys
from bundle._cli import command
for line in "ls m.pt", "convert m.pt -o m.safetensors --cast bfloat16", "average m.pt m.pt -o m", "verify m":
    command(line.split(), standalone_mode=False)
print(*{"torch", "jax", "tensorflow", "transformers", "fsspec"} & set(sys.modules), "none")
"""
    assert python("-c", script).stdout.splitlines()[-1] == "none"
