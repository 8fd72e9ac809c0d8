"""The `tensorbundle` command. Each verb is a module, imported only when it runs."""

import errno
import os
import re
import sys
from importlib import import_module
from typing import Any

import click

from bundle._cli.output import describe, notices, warn
from bundle._cli.verbs import JOBS, VERBS
from bundle._core.errors import BundleError


def _is_closed_pipe(error: Exception) -> bool:
    """Windows calls it an invalid argument. A failure of a checkpoint's file would name the file."""
    is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or (os.name == "nt" and is_invalid)


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in VERBS:
            return None
        verb: click.Command = getattr(import_module(f"bundle._cli.{cmd_name}"), cmd_name)
        verb.epilog = f"\b\nExample:\n  tensorbundle {VERBS[cmd_name].example}"
        return verb

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for job, verbs in JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(f"{name:8}", verb.summary) for name, verb in verbs.items()])

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        """click would keep only the last value of an option that is given twice."""
        name, verb, rest = super().resolve_command(ctx, args)
        if name == "merge" and any(
            re.fullmatch(r"--(method|recipe|base|weights)(=.*)?|.*\.ya?ml", word) for word in rest
        ):
            raise click.UsageError(
                "`merge` joins the parts of one checkpoint; to blend models, use `combine`"
            )
        if verb:
            given = verb.make_parser(click.Context(verb, ctx, resilient_parsing=True)).parse_args(
                rest.copy()
            )[2]
            for option in given:
                if (
                    isinstance(option, click.Option)
                    and not (option.multiple or option.is_flag)
                    and given.count(option) > 1
                ):
                    raise click.UsageError(f"{option.opts[-1]} is given more than once, but takes one value")
        return name, verb, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with notices():
                try:
                    return super().invoke(ctx)
                finally:
                    sys.stdout.flush()
        except (BundleError, OSError, MemoryError) as error:
            if _is_closed_pipe(error):
                os.dup2(
                    os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
                )  # Python flushes again at exit.
            else:
                warn(f"error: {describe(error)}")
            ctx.exit(2 if ctx.invoked_subcommand == "diff" else 1)  # For diff, 1 means a difference.
        except ValueError as error:
            warn(f"error: {error}")
            ctx.exit(2)


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tensorbundle")
def command() -> None:
    """Inspect, verify, merge and edit checkpoints: TensorFlow bundles, PyTorch files and safetensors."""


def main() -> None:
    command(prog_name="tensorbundle", windows_expand_args=False)
