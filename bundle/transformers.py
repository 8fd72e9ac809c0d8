"""Safe, background checkpoints for Hugging Face's Trainer. Importing this module imports transformers."""

import importlib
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
from bundle._core.errors import MismatchError, UnsupportedError
from bundle._frameworks.torch_saving import Unwritten, withheld
from bundle._state.memory import describe
from bundle._storage import resolve
from bundle._training import ranks, trainer_steps
from bundle._training.background import Background
from bundle._training.commits import Commit
from bundle._training.foreign_steps import hidden
from bundle._training.place import Place
from bundle._training.snapshot import Snapshot
from bundle.ops._warm.start import warm_start

__all__ = ["TrainerMixin"]

_library: Any = importlib.import_module("transformers")
_OVERRIDDEN = ("_save_checkpoint", "_get_output_dir", "_load_best_model", "_issue_warnings_after_load")
_TRUSTED = ("bundle", "transformers", "trl")  # Their code reads no step unasked.
# Whether each of these callbacks is set to read a step in its `on_save`.
_UPLOADS: dict[str, Callable[[Any], Any]] = {
    "WandbCallback": lambda own: getattr(own, "_log_model", "checkpoint") == "checkpoint",
    "MLflowCallback": lambda own: getattr(own, "_log_artifacts", True),
    "TrackioCallback": lambda _: False,
}


class TrainerMixin:
    """Place it before `transformers.Trainer` or any subclass of that."""

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        if not (
            _library.__version__.startswith("5.") and all(hasattr(_library.Trainer, n) for n in _OVERRIDDEN)
        ):
            raise UnsupportedError(f"TrainerMixin needs transformers 5, not {_library.__version__}")
        if not isinstance(self, _library.Trainer):
            raise TypeError("TrainerMixin goes with a Trainer: class MyTrainer(TrainerMixin, Trainer)")
        self._steps = _Steps(self)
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
    strategies = {
        "DeepSpeed": args.deepspeed or getattr(trainer, "is_deepspeed_enabled", False),
        "FSDP": args.fsdp or getattr(trainer, "is_fsdp_enabled", False),
        "tensor parallelism": any(hasattr(p, "device_mesh") for p in trainer.model.parameters())
        if trainer
        else False,
        "XLA or Megatron": getattr(kind, "value", "") in ("XLA", "MEGATRON_LM"),
        "save_on_each_node": args.save_on_each_node,
    }
    for name in filter(strategies.get, strategies):
        raise UnsupportedError(
            f"TrainerMixin serves one process and DDP, but not {name}; use the stock Trainer"
        )


class _Steps(_library.TrainerCallback):  # type: ignore[misc]
    """The Trainer saves a step as ever, but into a hidden folder, and with its tensors held back."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._snapshot, self._ranks = trainer, Snapshot(), ranks.Ranks()
        self._background: Background | None = None
        self._is_training = False
        self.loading: Path | None = None
        self._shown: tuple[Path, dict[str, Any]] | None = None  # A step that hooks may change, as it was.

    def wait(self) -> None:
        if self._background:
            self._background.wait()

    def _on_first_rank(self, job: Callable[[], Any]) -> Any:
        return self._ranks.gather_and_broadcast(self.wait, lambda _: job())

    def expect_intact(self, step: Path) -> None:
        self.loading = step
        self._on_first_rank(partial(trainer_steps.expect_intact, step))

    @contextmanager
    def training(self, resume: Any) -> Iterator[Any]:
        """Gives the step to resume from."""
        run, self._ranks = Path(self._trainer.args.output_dir), ranks.of_this_job()
        self._trainer.add_callback(self)
        try:
            self._on_first_rank(partial(trainer_steps.tidy, run))
            if resume is True:  # With no step at all, the Trainer has its own error.
                resume = self._on_first_rank(partial(trainer_steps.newest_intact, run)) or True
            elif resume and Path(resume, TRAINER_STATE).exists():
                self.expect_intact(Path(resume))
            self._is_training, self.loading = True, Path(resume) if resume and resume is not True else None
            yield resume
            self._on_first_rank(lambda: None)
        finally:
            self._trainer.remove_callback(self)
            self._ranks.close()
            self._snapshot, self._ranks, self._is_training = Snapshot(), ranks.Ranks(), False
            self.wait()

    def _is_watched(self, is_best: bool) -> bool:
        """Whether other code may read the step as soon as it is saved. Any hook is told of the best one."""
        trainer = self._trainer
        hooks = (
            own
            for own in trainer.callback_handler.callbacks
            if own is not self and (_has_on_save(own) or (is_best and not _is_trusted(type(own))))
        )
        is_read = any(_UPLOADS.get(type(own).__name__, bool)(own) for own in hooks)
        is_urgent = getattr(trainer.args, "enable_jit_checkpoint", False) and not trainer.control.should_save
        return is_read or is_urgent or trainer.args.push_to_hub or not self._is_training

    def save(self, stock_save: Callable[[], None], trial: Any) -> None:
        trainer, start = self._trainer, time.perf_counter()
        state, run = trainer.state, Path(trainer._get_output_dir(trial))
        step = run / f"checkpoint-{state.global_step}"
        scratch = hidden(step, "unfinished")
        is_custom = any(_takes_part_in_saves(cls) for cls in type(trainer).__mro__ if not _is_trusted(cls))
        self._on_first_rank(partial(self._prepare, scratch, is_custom))
        withholding: Any = nullcontext({}) if is_custom else withheld(str(scratch), ("optimizer.pt",))
        with self._redirected(scratch), withholding as files:
            stock_save()
            staged = Path(trainer._get_output_dir(trial), step.name)
        best = run / f"checkpoint-{state.best_global_step}"
        if best == step or best.exists():
            state.best_model_checkpoint = str(Path(trainer._get_output_dir(trial), best.name))
        # Also the sign that every rank has written its own files.
        is_blocking = self._ranks.highest(int(is_custom or self._is_watched(best == step)))
        if trainer.args.should_save:
            state.save_to_json(staged / TRAINER_STATE)
            if (staged / "training_args.bin").exists():
                torch.save(trainer.args, staged / "training_args.bin")
            files = files if is_blocking else self._copied(files)
            kept = Path(state.best_model_checkpoint or step).name
            commit = Commit(state.global_step, str(step), 0, time.perf_counter() - start, 0)
            self._background = Background(partial(self._finish, files, staged, scratch, kept, commit))
            self._background.start()
        if is_blocking:
            self._on_first_rank(lambda: None)
            if trainer.args.push_to_hub:
                trainer._push_from_checkpoint(str(step))
            self._shown = (step, _versions(step)) if trainer.args.should_save else None

    def _prepare(self, scratch: Path, is_custom: bool) -> None:
        """A subclass may read or extend the run's other files, so they are linked into the hidden folder."""
        shutil.rmtree(scratch, ignore_errors=True)
        run = Path(self._trainer.args.output_dir).absolute()
        if is_custom and run.exists():
            (scratch / run.name).mkdir(parents=True)
            for entry in run.iterdir():
                if not entry.name.lstrip(".").startswith(("checkpoint-", "run-")):
                    (scratch / run.name / entry.name).symlink_to(entry, entry.is_dir())

    @contextmanager
    def _redirected(self, scratch: Path) -> Iterator[None]:
        """A subclass finds the step through the same setting as the Trainer does."""
        args, folder = self._trainer.args, self._trainer.args.output_dir
        args.output_dir = str(scratch / Path(folder).absolute().name)
        self._trainer._push_from_checkpoint = lambda _: None
        try:
            yield
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        finally:
            args.output_dir = folder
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
        self, files: dict[str, Unwritten], staged: Path, scratch: Path, best: str, commit: Commit
    ) -> None:
        args, step, start = self._trainer.args, Path(commit.path), time.perf_counter()
        try:
            for path, file in files.items():
                trainer_steps.write_file(path, *file)
            trainer_steps.commit(staged, step)
            for own in scratch.iterdir():  # What a subclass saved beside the step, such as a model card.
                for link in filter(Path.is_symlink, list(own.iterdir())):
                    link.unlink()
                for path, file_in in checksums.files_in(own).items():
                    Path(args.output_dir, path).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(file_in.path, Path(args.output_dir, path))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        if (args.save_total_limit or 0) > 0:
            trainer_steps.rotate(Place(resolve(step.parent)), args.save_total_limit, step.name, best)
        nbytes = sum(version[0] for version in _versions(step).values())
        replace(commit, nbytes=nbytes, write_seconds=time.perf_counter() - start).log()

    def on_save(self, *_: Any, **__: Any) -> None:
        """It comes after the other hooks, whose changes to the step get checksums too."""
        (step, before), self._shown = self._shown or (None, {}), None
        if step and step.exists() and (now := _versions(step)) != before:
            checksums.record(step, [name for name, version in now.items() if before.get(name) == version])


def _is_trusted(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _TRUSTED


def _takes_part_in_saves(cls: type) -> bool:
    """Such a class may read the files, or change the tensors, as soon as the stock code has saved them."""
    return any(name == "save_model" or name.startswith("_save") for name in vars(cls))


def _has_on_save(callback: Any) -> bool:
    method = getattr(callback, "on_save", None)
    return getattr(method, "__func__", method) not in (None, _library.TrainerCallback.on_save)


def _versions(step: Path) -> dict[str, Any]:
    return {name: file.version() for name, file in checksums.files_in(step).items()}
