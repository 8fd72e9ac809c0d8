"""Safe, background checkpoints for Hugging Face's Trainer. Importing this module imports transformers."""

import importlib
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bundle._checkpoint import checksums
from bundle._checkpoint.run.names import TRAINER_STATE
from bundle._checkpoint.run.note import Note
from bundle._core.errors import MismatchError, UnsupportedError
from bundle._core.finite import Finiteness
from bundle._core.reporting import notify
from bundle._frameworks import private
from bundle._models.withholding import Unwritten, withheld
from bundle._state.memory import describe
from bundle._storage import Location, Options, PathLike, resolve
from bundle._training import ranks, trainer_steps
from bundle._training.background import Background
from bundle._training.commits import Commit
from bundle._training.foreign_steps import hidden
from bundle._training.snapshot import Snapshot
from bundle._training.trainer_run import TrainerRun
from bundle.ops._warm_start import warm_start

__all__ = ["TrainerMixin"]

_library: Any = importlib.import_module("transformers")
_OVERRIDDEN = ("_save_checkpoint", "_get_output_dir", "_load_best_model", "_issue_warnings_after_load")
_NO_METRIC = re.compile(r"step|epoch|.*(_runtime|_per_second|_time)")
_TRUSTED = ("bundle", "transformers", "trl")  # Their code reads no step unasked.
# Whether each of these callbacks is set to read a step in its `on_save`.
_UPLOADS: dict[str, Callable[[Any], Any]] = {
    "WandbCallback": lambda callback: getattr(callback, "_log_model", "checkpoint") == "checkpoint",
    "MLflowCallback": lambda callback: getattr(callback, "_log_artifacts", True),
    "TrackioCallback": lambda _: False,
}


class TrainerMixin:
    """Place it before `transformers.Trainer` or any subclass of that.

    `mirror` is a second folder, or a URL, to which the steps are copied in the background.
    """

    def __init__(
        self: Any,
        *arguments: Any,
        mirror: PathLike | None = None,
        storage_options: Options = None,
        **options: Any,
    ) -> None:
        if not _library.__version__.startswith("5."):
            raise UnsupportedError(f"TrainerMixin needs transformers 5, not {_library.__version__}")
        for name in _OVERRIDDEN:
            private.attribute("transformers", _library.Trainer, name)
        if not isinstance(self, _library.Trainer):
            raise TypeError("TrainerMixin goes with a Trainer: class MyTrainer(TrainerMixin, Trainer)")
        self._steps = _Steps(self, None if mirror is None else resolve(mirror, storage_options))
        for given in (*arguments, *options.values()):
            if isinstance(given, _library.TrainingArguments):
                _expect_servable(given, None)
        super().__init__(*arguments, **options)
        _expect_servable(self.args, self)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if _library.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError("TrainerMixin must come before Trainer: class MyTrainer(TrainerMixin, Trainer)")

    def train(self: Any, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        with self._steps.training(resume_from_checkpoint) as step:
            return super().train(step, *arguments, **options)  # type: ignore[misc]

    def _save_checkpoint(self: Any, model: Any, trial: Any, *arguments: Any, **options: Any) -> None:
        self._steps.save(partial(super()._save_checkpoint, model, trial, *arguments, **options), trial)  # type: ignore[misc]

    def _get_output_dir(self: Any, trial: Any) -> Any:
        """Whoever asks for the folder is about to look into it."""
        self._steps.wait()
        if self.control.should_training_stop and self.args.save_total_limit == 1:
            self._steps.wait_for_mirrors()  # The Trainer is about to delete all steps but the best.
        return super()._get_output_dir(trial)  # type: ignore[misc]

    def _load_best_model(self: Any) -> None:
        self._steps.expect_intact(Path(self.state.best_model_checkpoint))
        super()._load_best_model()  # type: ignore[misc]

    def _issue_warnings_after_load(self: Any, result: Any) -> None:
        """The Trainer saves many models under older names, and then skips those names as it loads."""
        if result.missing_keys and result.unexpected_keys and self._steps.loading:
            unsaved = {*result.missing_keys} & {*(getattr(self.model, "_keys_to_ignore_on_save", None) or ())}
            try:
                warm_start(self._steps.loading, self.model, fresh=unsaved)
            except MismatchError:  # The file may fuse or split weights, which only transformers can undo.
                loaded, report = type(self.model).from_pretrained(
                    self._steps.loading,
                    config=self.model.config,
                    dtype=self.model.dtype,
                    output_loading_info=True,
                )
                if {*report["missing_keys"]} - unsaved:
                    raise
                self.model.load_state_dict(loaded.state_dict())
        else:
            super()._issue_warnings_after_load(result)  # type: ignore[misc]


def _expect_servable(args: Any, trainer: Any) -> None:
    """`trainer` is None until it is made, which a strategy may fail to do in a less telling way."""
    kind = getattr(getattr(trainer, "accelerator", None), "distributed_type", None)
    engine = getattr(getattr(getattr(trainer, "accelerator", None), "state", None), "deepspeed_plugin", None)
    config = engine.deepspeed_config if engine else {}
    checkpoint = config.get("checkpoint") or {}
    obstacles = {
        "XLA or Megatron": getattr(kind, "value", "") in ("XLA", "MEGATRON_LM"),
        "save_on_each_node": args.save_on_each_node or checkpoint.get("use_node_local_storage"),
        "DeepSpeed's own background writers": checkpoint.get("writer")
        or {"nebula", "datastates"} & {*config},
    }
    for name in filter(obstacles.get, obstacles):
        raise UnsupportedError(f"TrainerMixin does not serve {name}; use the stock Trainer")


class _Steps(_library.TrainerCallback):  # type: ignore[misc]
    """The Trainer saves a step as ever, but into a hidden folder, and with its tensors held back."""

    def __init__(self, trainer: Any, mirror: Location | None) -> None:
        self._trainer, self._snapshot, self._ranks = trainer, Snapshot(), ranks.Ranks()
        self._mirror, self._runs = mirror, dict[Path, TrainerRun]()  # A search has a run for each trial.
        self._background: Background | None = None
        self._is_training = False
        self.loading: Path | None = None
        self._shown: tuple[Path, dict[str, Any]] | None = None  # A step that hooks may change, as it was.

    def wait(self) -> None:
        if self._background:
            self._background.wait()

    def wait_for_mirrors(self) -> None:
        for run in self._runs.values():
            run.wait_for_mirror()

    def _on_first_rank(self, job: Callable[[], Any]) -> Any:
        return self._ranks.gather_and_broadcast(self.wait, lambda _: job())

    def _run_in(self, folder: Path) -> TrainerRun:
        if folder not in self._runs:
            is_trial = folder != Path(self._trainer.args.output_dir)
            self._runs[folder] = TrainerRun(
                folder, self._mirror / folder.name if self._mirror and is_trial else self._mirror
            )
        return self._runs[folder]

    def expect_intact(self, step: Path) -> None:
        self.loading = step
        self._on_first_rank(partial(trainer_steps.expect_intact, step))

    @contextmanager
    def training(self, resume: Any) -> Iterator[Any]:
        """Gives the step to resume from."""
        folder, self._ranks, self._runs = Path(self._trainer.args.output_dir), ranks.of_this_job(), {}
        self._trainer.add_callback(self)
        try:
            if self._ranks.size > 1:
                ranks.expect_shared(self._ranks, resolve(folder))
            wanted = resume is True or (bool(resume) and Path(resume))
            self.loading = self._on_first_rank(lambda: self._run_in(folder).begin(wanted))
            self._is_training = True
            # A script cannot tell beforehand whether the mirror has a step.
            if self._mirror and wanted is True and not self.loading:
                notify(f"neither {folder} nor its mirror has a step, so the training starts afresh")
                resume = None
            # With no step to resume from, the Trainer has its own error.
            yield str(self.loading) if self.loading else resume
            self._on_first_rank(self._settle)
        finally:
            self._trainer.remove_callback(self)
            self._ranks.close()
            self._ranks, self._is_training = ranks.Ranks(), False
            self.wait()
            self._snapshot.keep_only(())

    def _settle(self) -> None:
        for run in self._runs.values():
            run.settle()

    def _is_watched(self, is_best: bool) -> bool:
        """Whether other code may read the step as soon as it is saved. Any hook is told of the best one."""
        trainer = self._trainer
        hooks = (
            callback
            for callback in trainer.callback_handler.callbacks
            if callback is not self
            and (_has_on_save(callback) or (is_best and not _is_trusted(type(callback))))
        )
        is_read = any(_UPLOADS.get(type(hook).__name__, bool)(hook) for hook in hooks)
        is_urgent = getattr(trainer.args, "enable_jit_checkpoint", False) and not trainer.control.should_save
        return is_read or is_urgent or trainer.args.push_to_hub or not self._is_training

    def save(self, stock_save: Callable[[], None], trial: Any) -> None:
        trainer, start = self._trainer, time.perf_counter()
        state, folder = trainer.state, Path(trainer._get_output_dir(trial))
        step = folder / f"checkpoint-{state.global_step}"
        # A subclass must find what it would under the stock Trainer, so its step is written in place.
        is_custom = any(_takes_part_in_saves(cls) for cls in type(trainer).__mro__ if not _is_trusted(cls))
        scratch = None if is_custom else hidden(step, "unfinished")
        self._on_first_rank(partial(self._prepare, step, is_custom))
        withholding: Any = (
            withheld(str(scratch), ("optimizer.pt",))
            if scratch and not _is_sharded(trainer)
            else nullcontext({})
        )
        with self._redirected(folder, scratch), withholding as files:
            stock_save()
            staged = Path(trainer._get_output_dir(trial), step.name)
        best = folder / f"checkpoint-{state.best_global_step}"
        if best == step or best.exists():
            state.best_model_checkpoint = str(Path(trainer._get_output_dir(trial), best.name))
        # This exchange is also the sign that each rank has written its files.
        finiteness = Finiteness(self._ranks.highest(_finiteness_of(trainer.model)))
        is_blocking = self._ranks.highest(int(is_custom or self._is_watched(best == step)))
        if self._ranks.rank == 0:
            state.save_to_json(staged / TRAINER_STATE)
            if (staged / "training_args.bin").exists():
                torch.save(trainer.args, staged / "training_args.bin")
            files = files if is_blocking else self._copied(files)
            run = self._run_in(folder)
            if is_blocking and self._is_training:
                run.withhold(step.name)
            note = partial(
                run.next_note,
                state.global_step,
                trainer.args.save_total_limit,
                _metrics_of(state),
                finiteness,
            )
            commit = Commit(state.global_step, str(step), 0, time.perf_counter() - start, 0)
            self._background = Background(partial(self._finish, files, staged, run, note, commit))
            self._background.start()
        if is_blocking:
            self._on_first_rank(lambda: None)
            if trainer.args.push_to_hub:
                trainer._push_from_checkpoint(str(step))
            self._shown = step, _versions(step) if self._ranks.rank == 0 else {}

    def _prepare(self, step: Path, is_in_place: bool) -> None:
        shutil.rmtree(hidden(step, "unfinished"), ignore_errors=True)
        if is_in_place:
            trainer_steps.open_in_place(step)

    @contextmanager
    def _redirected(self, folder: Path, scratch: Path | None) -> Iterator[None]:
        """Nothing is deleted or pushed before the step is durable."""
        args = self._trainer.args
        settings = args.output_dir, args.save_total_limit
        args.output_dir, args.save_total_limit = str(scratch) if scratch else args.output_dir, None
        self._trainer._push_from_checkpoint = lambda _: None
        try:
            yield
        except BaseException:
            if self._ranks.rank == 0:
                trainer_steps.tidy(folder)
            raise
        finally:
            args.output_dir, args.save_total_limit = settings
            del self._trainer._push_from_checkpoint

    def _copied(self, files: dict[str, Unwritten]) -> dict[str, Unwritten]:
        tensors = {
            (path, key): tensor for path, file in files.items() for key, tensor in file.tensors.items()
        }
        copies = self._snapshot.take(tensors, {at: describe(at[1], tensor) for at, tensor in tensors.items()})
        return {
            path: file._replace(tensors={key: copies[path, key] for key in file.tensors})
            for path, file in files.items()
        }

    def _finish(
        self,
        files: dict[str, Unwritten],
        staged: Path,
        run: TrainerRun,
        make_note: Callable[[], Note],
        commit: Commit,
    ) -> None:
        step, start = Path(commit.path), time.perf_counter()
        try:
            for path, file in files.items():
                trainer_steps.write_file(path, *file)
            trainer_steps.commit(staged, step, note := make_note())
        finally:
            trainer_steps.tidy(step.parent)
        nbytes = sum(version[0] for version in _versions(step).values())
        replace(commit, nbytes=nbytes, write_seconds=time.perf_counter() - start).log()
        run.note_commit(note, step.name)

    def on_save(self, *_: Any, **__: Any) -> None:
        """It comes after the other hooks, whose changes to the step get checksums too."""
        shown, self._shown = self._shown, None
        if shown:
            self._on_first_rank(partial(self._accept_changes, *shown))

    def _accept_changes(self, step: Path, before: dict[str, Any]) -> None:
        if step.exists() and (now := _versions(step)) != before:
            checksums.record(step, [name for name, version in now.items() if before.get(name) == version])
        self._run_in(step.parent).release()


def _is_sharded(trainer: Any) -> bool:
    """Every rank then writes files, which it must finish before the first can commit them."""
    is_parallel = any(hasattr(parameter, "device_mesh") for parameter in trainer.model.parameters())
    return bool(is_parallel or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)


def _finiteness_of(model: Any) -> Finiteness:
    """The worst value in this rank's trained weights. A sum shows a finite part with no copy."""
    trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
    parts = [
        parameter.to_local() if hasattr(parameter, "to_local") else getattr(parameter, "ds_tensor", parameter)
        for parameter in trained
    ]
    with torch.no_grad():
        sums = [part.sum() for part in parts]
        suspects = [part for part, total in zip(parts, sums, strict=True) if not total.isfinite()]
        if any(part.isnan().any() for part in suspects):
            return Finiteness.NAN
        return Finiteness.INFINITE if any(part.isinf().any() for part in suspects) else Finiteness.FINITE


def _metrics_of(state: Any) -> dict[str, float]:
    """What the Trainer has logged at this step, less its timings."""
    logged = {
        name: value
        for log in state.log_history
        if log.get("step") == state.global_step
        for name, value in log.items()
    }
    return {
        name: float(value)
        for name, value in logged.items()
        if isinstance(value, int | float) and not _NO_METRIC.fullmatch(name)
    }


def _is_trusted(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _TRUSTED


def _takes_part_in_saves(cls: type) -> bool:
    """Such a class may read the files, or change the tensors, as soon as the stock code has saved them."""
    return any(
        name in ("save_model", "_get_output_dir", "store_flos") or name.startswith("_save")
        for name in vars(cls)
    )


def _has_on_save(callback: Any) -> bool:
    method = getattr(callback, "on_save", None)
    return getattr(method, "__func__", method) not in (None, _library.TrainerCallback.on_save)


def _versions(step: Path) -> dict[str, Any]:
    return {name: file.version() for name, file in checksums.files_in(step).items()}
