from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import click

from bundle._cli import options, output
from bundle._core.errors import BundleError
from bundle._core.reporting import without_secrets
from bundle._core.source import Source
from bundle._storage import Options
from bundle.ops import _verify
from bundle.ops._verify_tensors import Verification


@click.command()
@click.argument("paths", type=options.PATH, metavar="PATH...", nargs=-1, required=True)
@click.option("-r", "--recursive", is_flag=True, help="Check the checkpoints in every folder below PATH too.")
@click.option("--finite", is_flag=True, help="Fail for a tensor that holds a NaN or an infinity.")
@click.option("--allow-missing", is_flag=True, help="Pass a worker's part, whose slices leave gaps.")
@options.bases
@options.as_json
@options.scheduler
@options.storage_options
def verify(
    paths: tuple[str, ...],
    recursive: bool,
    finite: bool,
    allow_missing: bool,
    bases: tuple[str, ...],
    as_json: bool,
    scheduler: str | None,
    storage_options: Options,
) -> None:
    """Check every checksum and every tensor's coverage; in a folder, of every checkpoint."""
    reports = {}
    with options.executor_at(scheduler) as executor:
        check = partial(
            _verify.verify,
            recursive=recursive,
            finite=finite,
            allow_missing=allow_missing,
            executor=executor,
            storage_options=storage_options,
        )
        for given in paths:
            path = without_secrets(given) if given.startswith("http") or "@" in given else given
            reports[path] = _check(partial(check, _with_bases(given, bases, storage_options)))
            if not as_json:
                _print(path, reports[path])
    if as_json:
        output.say_json({path: {"ok": report.ok, **asdict(report)} for path, report in reports.items()})
    if not all(report.ok for report in reports.values()):
        raise SystemExit(1)


def _with_bases(path: str, bases: tuple[str, ...], storage_options: Options) -> str | Source:
    if not bases:
        return path
    from bundle._cli.bases import open_with_bases

    return Source(open_with_bases(path, bases, storage_options))


def _check(check: Callable[[], Verification]) -> Verification:
    try:
        with output.progress("verifying", None):
            return check()
    except (BundleError, OSError) as error:
        return Verification(problems=[output.describe(error)])


def _print(path: str, report: Verification) -> None:
    tensors = output.counted(report.tensors, "tensor")
    if report.ok:
        output.say(f"{path}: OK, {tensors}, {output.size(report.nbytes)}")
    else:
        output.say(
            f"{path}: FAILED"
            + (f", {len(report.bad_tensors):,} of {tensors} bad" if report.bad_tensors else "")
        )
    output.say(*(f"  {line}" for line in dict.fromkeys([*report.problems, *report.bad_tensors.values()])))
    output.say(*(f"  note: {note}" for note in report.notes))
