"""Help, trees, narrow terminals and notebooks."""

import shlex
import sys

import click
import numpy as np
import pytest

import bundle
from bundle._cli import command, tables
from bundle._cli.verbs import VERBS


@pytest.mark.parametrize("name", VERBS)
def test_help_explains_each_flag_and_has_an_example_that_parses(cli, name):
    verb = command.get_command(None, name)
    assert VERBS[name].example in cli(name, "-h").output
    assert all(option.help for option in verb.params if isinstance(option, click.Option))
    assert verb.make_context(name, shlex.split(VERBS[name].example)[1:]).params


def test_ls_is_in_natural_order_and_folds_only_equal_layers(here, cli):
    widths = {number: 3 if number == 10 else 2 for number in range(12)}
    bundle.save("m", {f"layers.{number}.w": np.zeros(width, np.float32) for number, width in widths.items()})
    assert [line.split(".")[1] for line in cli("ls", "m").output.splitlines()[1:-1]] == list(map(str, widths))
    assert [line.split() for line in cli("ls", "m", "--depth", 2).output.splitlines()[1:-1]] == [
        ["layers", "25", "100", "B"],
        ["0..9", "(x10)", "20", "80", "B"],
        ["10", "3", "12", "B"],
        ["11", "2", "8", "B"],
    ]
    assert cli("ls", "m", "--depth", 1).output.endswith("100 B (bundle)\n")


def test_a_table_fits_a_terminal_and_is_whole_in_a_pipe(capsys, monkeypatch):
    rows = [("KEY", "SIZE", ""), ("start" + "幅" * 60 + "end", "12 B", "█" * 30)]
    tables.table(rows)
    assert rows[1][0] in capsys.readouterr().out
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    tables.table(rows)
    line = capsys.readouterr().out.splitlines()[1]
    assert (
        len(line) + line.count("幅") <= 40 and line.startswith("start") and "end" in line and "12 B" in line
    )


def test_diff_tells_a_difference_from_a_failure(here, cli):
    for name in "ab":
        bundle.save(name, {name: np.ones(1)})
    cli("diff", "a", "b", exits=1)
    cli("diff", "a", "absent", exits=2)


def test_a_notebook_shows_text_as_text(here):
    bundle.save("m", {"<script>": np.ones(1)})
    (here / "m.data-00000-of-00001").write_bytes(bytes(8))
    shown = (
        bundle.open("m"),
        bundle.ops.verify("m"),
        bundle.ops.diff({"<script>": np.ones(1)}, {"b": np.ones(1)}),
    )
    for html in (value._repr_html_() for value in shown):
        assert "&lt;script&gt;" in html and "<script>" not in html


@pytest.mark.parametrize("width", [40, 60, 80])
def test_keys_are_the_last_thing_that_a_narrow_terminal_cuts(capsys, monkeypatch, width):
    keys = [f"transformer.h.{layer}.attention.query.weight" for layer in range(5)]
    rows = [(key, "float32", "[768, 2304]", f"{at}.8 MiB", f"0.12{at}4") for at, key in enumerate(keys)]
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    tables.table_of_keys([("KEY", "DTYPE", "SHAPE", "SIZE", "RMS"), *rows], right=(3, 4))
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= width
    assert "transformer.h." in text and "..." not in text
    for key, *cells in rows:
        assert all(cell in text for cell in (key.removeprefix("transformer.h."), *cells))


def test_a_cast_says_when_tensorflow_could_no_longer_join_the_slices(here, cli):
    bundle.save("m", {"w": np.ones((4, 5), "f4")})
    cli("convert", "m", "-o", "sliced", "--slices", "w=2")
    assert "only slice by slice" in cli("convert", "sliced", "-o", "half", "--cast", "float16").output
    assert (
        "note" not in cli("convert", "sliced", "-o", "whole", "--cast", "float16", "--slices", "*=1").output
    )
    assert "note" not in cli("convert", "half", "-o", "renamed", "--rename", "w=v").output
