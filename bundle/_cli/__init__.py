"""The `tensorbundle` command. Each verb is a module, imported only when it runs."""

import os
import sys
from importlib import import_module
from typing import Any

import click

from bundle._cli.output import describe, warn
from bundle._core.errors import BundleError
from bundle._core.reporting import listening, on_notice

_VERBS = ("ls", "show", "verify", "merge", "diff", "average", "convert", "code")


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(import_module(f"bundle._cli.{cmd_name}"), cmd_name) if cmd_name in _VERBS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with listening(on_notice, lambda text: warn(f"note: {text}")):
                try:
                    return super().invoke(ctx)
                finally:
                    sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit.
            ctx.exit(1)
        except (BundleError, OSError, MemoryError) as error:
            warn(f"error: {describe(error)}")
            ctx.exit(1)
        except ValueError as error:
            warn(f"error: {error}")
            ctx.exit(2)


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tensorbundle")
def command() -> None:
    """Inspect, verify, merge and edit checkpoints: TensorFlow bundles, PyTorch files and safetensors."""


def main() -> None:
    command(prog_name="tensorbundle", windows_expand_args=False)
