"""Break the commit, checksum and retention code in a copy, one way at a time; a test must fail for each."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CRASHES, SHARED = "storage/test_crashes.py", "storage/test_shared_folders.py"
RACES, SOURCES = "storage/test_stores.py -k interleaved", "test_sources.py -k damage"
MANAGER = "training/test_policies.py training/test_manager.py"
SWITCHING, MODEL, PATHS = "folders/test_switching.py", "training/test_model.py", "test_paths.py"
SEEDED, HISTORY = f"{MODEL} -k changes_of_node", "training/test_history.py"
COLUMNS = "bundles/test_columns.py"
DEVICES = "state/test_accelerators.py"
INCREMENTAL, BLOCKS = "training/test_incremental.py", "bundles/test_blocks_and_ties.py"

# For each file: the text, what replaces it, and the tests to run.
MUTATIONS = {
    "_formats/bundle/compression/decoded.py": [
        (
            "if crc32c(stored) != coding.stored_crcs[number]:",
            "if False:",
            "compression/test_bundles.py -k flipped",
        ),
        ("if crc32c(out.data) == coding.crcs[number]:", "if True:", "compression/test_bundles.py -k changed"),
    ],
    "_formats/bundle/compression/chunks.py": [
        (
            "if zstandard.frame_content_size(stored) != count:",
            "if False:",
            "compression/test_bundles.py -k bomb",
        )
    ],
    "_checkpoint/compressing.py": [
        (
            "    return any(ours.exists()",
            "    return False and any(ours.exists()",
            "compression/test_bundles.py -k never_replaces",
        )
    ],
    "_training/trainer_run.py": [
        (
            'nonfinite={"weights": level} if level else {}',
            "nonfinite={}",
            "training/test_trainer.py -k divergence",
        )
    ],
    "_training/following.py": [
        ("step.serial > self._newest_given", "True", "training/test_mirror.py -k never_goes_back")
    ],
    "ops/_serving.py": [
        ("    if rivals:", "    if False:", "tensorflow_jobs/test_jobs.py -k guess"),
        ("in lacked_by(template, tensors)", "in ()", "tensorflow_jobs/test_jobs.py -k same_vocabulary"),
    ],
    "_storage/backends/system.py": [("os.fsync(descriptor)", "pass", f"{SHARED} -k synced")],
    "_storage/commit/by_rename.py": [
        ("        confirm()\n        self.sync()", "        confirm()", CRASHES),
        ("self.files.index.path)\n        self.sync()", "self.files.index.path)", CRASHES),
        ("plan(len(data), self._live(present))", "plan(len(data), ())", CRASHES),
        ("self.target.path)\n        self.sync()", "self.target.path)", f"{CRASHES} -k survives"),
        ("self.claim.confirm()", "pass", f"{SHARED} -k claim"),
    ],
    "_storage/commit/leases.py": [
        ('match["domain"] == own.domain != _NO_DOMAIN', "True", f"{SHARED} -k machine"),
        ("if not rivals:", "if True:", f"{SHARED} -k claim"),
    ],
    "_storage/commit/folder_swap.py": [
        ("if switch.begin(names):", "if False:", SWITCHING),
        ("self._staging.claim.confirm()", "pass", SWITCHING),
    ],
    "_storage/commit/by_upload.py": [
        ("self._switch(index, self._base,", "self._switch(index, self.files.index.version(),", RACES),
        ("if stale and replaced.items()", "if False and replaced.items()", RACES),
    ],
    "_formats/bundle/transaction.py": [
        ("plan.confirm, then", "lambda: None, then", "bundles/test_merge.py"),
        ("plan.watched += watched", "pass", INCREMENTAL),
    ],
    "_formats/bundle/merge_plan.py": [
        ("self._check_coverage(allow_missing)", "pass", "bundles/test_merge.py")
    ],
    "_transfer/fetcher.py": [
        ("self.expect(piece, self.crc.join(found))", "pass", SOURCES),
        ("self.expect(piece, found)", "pass", "bundles/test_damage.py"),
    ],
    "_transfer/gathering.py": [("                on_damage(row)", "                pass", COLUMNS)],
    "_transfer/taking.py": [("fetcher.expect(run, fetcher.crc.join(parts))", "pass", COLUMNS)],
    "_formats/bundle/reader.py": [("if CRC32C.update(data) == crc:", "if True:", COLUMNS)],
    "_formats/bundle/columns.py": [
        ("& (starts >= before)", "", COLUMNS),
        ("is_sound &= own[:, axis] == sizes[:, axis]", "pass", COLUMNS),
    ],
    "ops/_merging/halves.py": [("if roundings > 0 and", "if False and", "ops/test_in_bulk.py")],
    "_transfer/stored.py": [
        ("fetcher.expect(piece, self._crc)", "pass", SOURCES),
        ("self._lookups_verify or not as_opened", "self._lookups_verify", SOURCES),
    ],
    "_transfer/pieces.py": [("runs if crc.join(runs) == self.crc else []", "runs", BLOCKS)],
    "_state/restore/filling.py": [("tensors.verify(_requests", "list(_requests", SOURCES)],
    "_training/place.py": [
        ("version if look.step.id == step.id or look.step.is_unread else None", "version", MANAGER),
        ("for number in _unfinished(holding)}", "for number in ()}", MANAGER),
        ("if step.id in lasting:", "if False:", "training/test_other_runs.py -k managers"),
    ],
    "_training/lineage.py": [
        ("if parent is None:\n                raise", "if False:\n                raise", MANAGER),
        ("is_rollback = ledger.head is None or", "is_rollback = False and", SEEDED),
    ],
    "_training/resuming.py": [("if others:", "if False:", MANAGER)],
    "_training/transfer.py": [
        ("if not is_one_run(near, far):", "if False:", HISTORY),
        ("if rivals := ledger.rivals(far):", "if rivals := []:", SEEDED),
        ("for name, score in lacking.items():", "for name, score in {}.items():", SEEDED),
    ],
    "_training/manager.py": [
        ("self._mirror.catch_up(Request(self._keeper.lineage.saved))", "self._mirror.join()", SEEDED)
    ],
    "_training/pruning.py": [("holding = _examined(holding, step)", "pass", "cli/test_runs.py")],
    "_checkpoint/run/step.py": [('self.owner in (step.id, step.id.partition("x")[0])', "True", HISTORY)],
    "_checkpoint/run/ledger.py": [
        ("max(tips, key=lambda tip: tip.serial)", "tips[0]", SEEDED),
        ("step.serial <= last_of[step.branch]", "True", SEEDED),
    ],
    "_checkpoint/run/ancestry.py": [("earlier[rules] = ledger.highest_serial", "pass", HISTORY)],
    "_checkpoint/run/plan.py": [
        ("        if step.id in damaged:", "        if False:", MANAGER),
        ("policy.keep_finite and", "False and", MODEL),
        ("if step.id in kept and not target", "if step is ledger.head and not target", SEEDED),
    ],
    "_training/incremental.py": [
        ("dtype_name, self._digests[piece])", "dtype_name, old.digest)", INCREMENTAL),
        (".version() != file.version:", ".version() is None:", INCREMENTAL),
        ("is_for_good or newest", "newest", MODEL),
    ],
    "_training/families.py": [
        ("1 - self._family_of[step]", "self._family_of[step]", INCREMENTAL),
        ("own.digest.startswith(digest(run), 16 * at)", "run", INCREMENTAL),
        ("dtype_name, hashed)", "dtype_name, old.digest)", INCREMENTAL),
        ("files & taken and", "False and", INCREMENTAL),
    ],
    "_frameworks/torch_devices.py": [
        (".synchronize()", "", DEVICES),
        ("pin_memory=True)).is_cpu:", "pin_memory=True)) is not None:", DEVICES),
        ("        copies.wait()\n        return", "        return", DEVICES),
        ("        self.copies.wait()\n", "", DEVICES),
    ],
    "_frameworks/for_torch.py": [
        ("            copies.wait()", "            pass", DEVICES),
        ("[: 1 + is_last]", "[:0]", DEVICES),
        ("tensor[index(box)], stream)", "tensor[index(box)], devices.stream_of(tensor))", DEVICES),
    ],
    "_checkpoint/destination.py": [
        ("    _check_occupant(path, form, old, named)\n", "", PATHS),
        ("if isinstance(old, Folder):", "if isinstance(old, Folder) and (old := None):", PATHS),
    ],
    "_checkpoint/save.py": [("if not options.allow_loss:", "if False:", "ops/test_working_models.py")],
}


def survives(copy: Path, tests: str) -> bool:
    arguments = [f"tests/{word}" if ".py" in word else word for word in tests.split()]
    command = [sys.executable, "-B", "-m", "pytest", "-xq", *arguments]
    return subprocess.run(command, cwd=copy, capture_output=True, check=False).returncode != 1


def main() -> int:
    survivors, passing = 0, set[str]()
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("bundle", "tests"):
            shutil.copytree(ROOT / name, Path(scratch, name))
        shutil.copy(ROOT / "pyproject.toml", scratch)
        for name in sys.argv[1:] or MUTATIONS:
            source = (path := Path(scratch, "bundle", name)).read_text("utf-8")
            for old, new, tests in MUTATIONS[name]:
                if old not in source:
                    sys.exit(f"{name} no longer holds {old!r}")
                path.write_text(source, "utf-8")
                if tests not in passing and not survives(Path(scratch), tests):
                    sys.exit(f"{tests} fails with nothing broken")
                passing.add(tests)
                path.write_text(source.replace(old, new), "utf-8")
                survivors += (survived := survives(Path(scratch), tests))
                print("SURVIVED" if survived else "caught", name, repr(old), flush=True)
            path.write_text(source, "utf-8")
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main())
