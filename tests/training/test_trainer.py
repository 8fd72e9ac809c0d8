"""TrainerMixin, beside the stock Trainer."""

import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest

import bundle
from bundle import ops
from tests.support.models import adapted, logits, pretrained, tiny
from tests.support.oracles import need
from tests.support.samples import assert_same, files, flip, torchrun

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def runs(here):
    need("transformers"), need("accelerate")
    return need("tests.training.trainers")


def trained(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    return dict(trainer.model.state_dict())


@pytest.mark.parametrize("is_peft", [False, True])
def test_steps_equal_the_stock_ones_and_each_resumes_the_others(runs, is_peft):
    stock = need("transformers").Trainer
    expected = trained(runs.trainer("stock", stock, is_peft))
    assert_same(trained(runs.trainer("ours", is_peft=is_peft)), expected)
    assert sorted(os.listdir("ours")) == sorted(os.listdir("stock")) and ops.verify("ours").ok
    theirs = {*os.listdir("stock/checkpoint-4")}
    assert {*os.listdir("ours/checkpoint-4")} == {*theirs, "tensorbundle.checksums.json"}
    for name in (name for name in theirs if name.endswith((".safetensors", ".pt", ".pth"))):
        assert ops.diff(f"ours/checkpoint-4/{name}", f"stock/checkpoint-4/{name}").equal
    assert_same(trained(runs.trainer("again", stock, is_peft), "ours/checkpoint-4"), expected)
    os.remove("stock/checkpoint-8/trainer_state.json"), os.truncate("stock/checkpoint-6/optimizer.pt", 900)
    with pytest.warns(bundle.Notice, match="skipped") as notices:
        assert_same(trained(runs.trainer("stock", is_peft=is_peft), True), expected)
    assert sum("skipped" in str(own.message) for own in notices) == 2 and ops.verify("stock").ok


def test_damage_to_any_file_is_found(runs):
    expected = trained(runs.trainer("run"))
    for path in Path("run/checkpoint-8").iterdir():
        flip(path, -3)
        assert not ops.verify("run").ok, path
        flip(path, -3)
    flip("run/checkpoint-8/model.safetensors", -3)
    with pytest.raises(bundle.CorruptError, match="fails its checksum"):
        trained(runs.trainer("run"), "run/checkpoint-8")
    with pytest.warns(bundle.Notice, match="checkpoint-8"):
        assert_same(trained(runs.trainer("run"), True), expected)


def test_training_goes_on_while_a_snapshot_is_written(runs, monkeypatch):
    expected = trained(runs.trainer("stock", need("transformers").Trainer, max_steps=4))
    steps, has_moved_on = need("bundle._training.trainer_steps"), threading.Event()
    write = steps.write_file

    class Moving(need("transformers").TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                assert [name for name in os.listdir("run") if name[0] != "."] == []
                has_moved_on.set()

    monkeypatch.setattr(steps, "write_file", lambda *given: has_moved_on.wait(20) and write(*given))
    assert_same(trained(runs.trainer("run", callbacks=[Moving()], max_steps=4)), expected)
    for name in ("model.safetensors", "optimizer.pt"):
        assert ops.diff(f"run/checkpoint-2/{name}", f"stock/checkpoint-2/{name}").equal


def test_the_best_model_callbacks_hooks_and_subclasses(runs):
    library, seen = need("transformers"), []

    class Reading(library.TrainerCallback):
        def on_save(self, args, state, control, **_):
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            seen.append(len(bundle.load(folder)))
            (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")

    class Extra(library.Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            shutil.copy(folder / "model.safetensors", folder / "extra.bin")
            Path(self.args.output_dir, "card.md").write_text("Mine.")

    results = []
    for name, cls, hooks in (
        ("stock", library.Trainer, []),
        ("plain", runs.Ours, []),
        ("hooked", runs.Ours, [Reading()]),
        ("subclass", type("Both", (bundle.transformers.TrainerMixin, Extra), {}), []),
    ):
        trainer = runs.trainer(name, cls, callbacks=[library.EarlyStoppingCallback(2), *hooks], **runs.BEST)
        weights, (step,) = trained(trainer), Path(name).glob("*checkpoint-*")
        assert (
            trainer.state.best_model_checkpoint == str(step)
            and step.name != f"checkpoint-{trainer.state.global_step}"
        )
        assert ops.verify(name).ok
        results.append((weights, (step / "trainer_state.json").read_text().count("EarlyStopping"), step.name))
    assert_same(results, results[:1] * 4)
    assert len(seen) > 1 and Path("subclass/card.md").exists() and any(Path("subclass").glob("*/extra.bin"))


def test_a_killed_ddp_run_resumes_bit_for_bit(runs, torch):
    torchrun(2, runs.__file__, "stock")
    assert "SIGKILL" in torchrun(2, runs.__file__, "ours", "checkpoint-6", exits=1).stderr
    assert ".checkpoint-6.unfinished" in os.listdir("ours") and "checkpoint-6" not in os.listdir("ours")
    torchrun(2, runs.__file__, "ours")
    assert os.listdir("ours") == os.listdir("stock")
    for rank in (0, 1):
        assert_same(torch.load(f"ours-{rank}.pt"), torch.load("stock-0.pt"))


def test_what_cannot_be_served_is_refused_at_once(runs):
    with pytest.raises(bundle.UnsupportedError, match="save_on_each_node"):
        runs.trainer("run", save_on_each_node=True)
    with pytest.raises(TypeError, match="before Trainer"):
        type("Wrong", (need("transformers").Trainer, bundle.transformers.TrainerMixin), {})


def test_a_model_is_exported_as_a_folder_that_loads(torch, here):
    for folder, model in (("m/", tiny("gpt2")), ("m", tiny("llama", tie_word_embeddings=True).bfloat16())):
        bundle.save(folder, torch.nn.DataParallel(model), max_shard_size=3000)
        assert torch.equal(logits(pretrained("m")), logits(model))
    wrapped = adapted(tiny("llama"), "theirs", target_modules=["q_proj"], modules_to_save=["lm_head"])
    bundle.save("adapter/", wrapped)
    assert ops.diff("adapter", "theirs").equal
    assert torch.equal(
        logits(need("peft").PeftModel.from_pretrained(tiny("llama"), "adapter")), logits(wrapped)
    )
    with pytest.raises(bundle.BundleError, match="holds an adapter"):
        bundle.save("adapter/", tiny("llama"))


def test_an_accelerator_resumes_inside_an_accumulation(torch, here):
    accelerate = need("accelerate")

    def run(folder, last):
        torch.manual_seed(0)
        stateful = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = accelerate.Accelerator(
            gradient_accumulation_steps=3, dataloader_config=stateful, cpu=True
        )
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        loader = torch.utils.data.DataLoader(torch.randn(14, 4), 2, shuffle=True)
        model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)
        accelerator.register_for_checkpointing(count := torch.nn.BatchNorm1d(4))
        with bundle.CheckpointManager(folder) as manager:
            found = manager.restore(into=(state := {"accelerator": accelerator}))
            step = found.step if found else 0
            while step < last:
                for batch in loader:
                    with accelerator.accumulate(model):
                        accelerator.backward(model(count(batch).detach()).square().mean())
                        optimizer.step(), schedule.step(), optimizer.zero_grad()
                    manager.save(step := step + 1, state)
                    if step == last:
                        break
        accelerate.state.GradientState._reset_state()
        return [dict(model.state_dict()), dict(count.state_dict()), schedule.get_last_lr()]

    expected = run("straight", 16)
    for last in (2, 3, 7, 8, 12):
        run("broken", last)
    assert_same(run("broken", 16), expected)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_neox"])
def test_a_model_that_is_saved_under_older_names_resumes_whole(runs, torch, kind):
    library = need("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 20}
    config = library.AutoConfig.for_model(kind, **sizes, num_attention_heads=1, num_key_value_heads=1)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (16, 4))]

    def trainer():
        args = library.TrainingArguments("run", max_steps=4, save_steps=2, use_cpu=True, learning_rate=0.1)
        return runs.Ours(library.AutoModelForCausalLM.from_config(config), args, train_dataset=rows)

    expected = trained(trainer())
    assert_same(trained(trainer(), "run/checkpoint-2"), expected)


def test_accelerates_ranks_resume_at_any_step(torch, here):
    need("accelerate")
    torchrun(2, Path(__file__).with_name("accelerated.py"))


def at_step(number, action):
    class Acting(need("transformers").TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == number:
                action(model)

    return Acting()


def interrupt(_):
    raise KeyboardInterrupt


def numbers_in(folder):
    return sorted(int(path.name.partition("-")[2]) for path in Path(folder).glob("checkpoint-*"))


def test_a_divergence_keeps_the_last_finite_step_and_steps_shows_the_metrics(runs, cli):
    diverging = at_step(5, lambda model: model.lm_head.weight.data.fill_(float("nan")))
    options = {"save_total_limit": 1, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
    trained(runs.trainer("run", callbacks=[diverging], mixin={"mirror": "far"}, **options))
    assert numbers_in("run") == numbers_in("far") == [4, 8]
    first, last = json.loads(cli("steps", "run", "--json").output)["steps"]
    assert first["kept"] == ["last finite"] and last["kept"] == ["newest"]
    assert first["metrics"].keys() == {"loss", "grad_norm", "learning_rate", "eval_loss"}


@pytest.mark.parametrize("first", ["stock", "ours"])
def test_a_rollback_holds_after_a_kill(runs, first):
    stock = need("transformers").Trainer
    trained(runs.trainer("run", stock if first == "stock" else runs.Ours))
    shutil.copytree("run/checkpoint-2", "straight/checkpoint-2")
    nudge = at_step(3, lambda model: model.lm_head.weight.data.mul_(0.5))
    expected = trained(runs.trainer("straight", stock, callbacks=[nudge], max_steps=12), True)
    with pytest.raises(KeyboardInterrupt):
        trained(
            runs.trainer("run", callbacks=[nudge, at_step(5, interrupt)], max_steps=12), "run/checkpoint-2"
        )
    assert numbers_in("run") == [2, 4, 6, 8] and ops.diff("run", "straight/checkpoint-4").equal
    with pytest.raises(KeyboardInterrupt):
        trained(runs.trainer("run", callbacks=[at_step(9, interrupt)], max_steps=12), True)
    with pytest.raises(KeyboardInterrupt):
        trained(runs.trainer("run", stock, callbacks=[at_step(11, interrupt)], max_steps=12), True)
    assert ops.diff("run", "straight/checkpoint-10").equal
    assert_same(trained(runs.trainer("run", max_steps=12), True), expected)


def test_a_new_machine_goes_on_from_the_mirror(runs, s3_server):
    mixin = {"mirror": s3_server.folder(), "storage_options": s3_server.options}
    options = runs.BEST | {"save_total_limit": 2, "greater_is_better": True}
    expected = trained(runs.trainer("stock", need("transformers").Trainer, max_steps=12, **options))
    trainer = runs.trainer("run", mixin=mixin, max_steps=12, **options)
    trainer.add_callback(at_step(8, lambda _: setattr(trainer.control, "should_training_stop", True)))
    trained(trainer), shutil.rmtree("run")
    with pytest.raises(bundle.BundleError, match="resume_from_checkpoint=True"):
        trained(runs.trainer("run", mixin=mixin))
    assert_same(trained(runs.trainer("run", mixin=mixin, max_steps=12, **options), True), expected)
    far = bundle.CheckpointManager(mixin["mirror"], storage_options=s3_server.options)
    assert numbers_in("run") == numbers_in("stock") == far.steps()
    trained(runs.trainer("other", max_steps=2))
    with pytest.raises(bundle.BundleError, match="holds another run"):
        trained(runs.trainer("other", mixin=mixin), True)


@pytest.mark.parametrize(
    "method",
    [
        "_save_checkpoint",
        "save_model",
        "_save",
        "_save_optimizer_and_scheduler",
        "_save_scaler",
        "_save_rng_state",
    ],
)
def test_a_subclass_sees_what_it_would_under_the_stock_trainer(runs, method):
    stock, seen = need("transformers").Trainer, []

    def override(self, *arguments, **options):
        getattr(stock, method)(self, *arguments, **options)
        step = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        (step / "copy.bin").write_bytes((step / "model.safetensors").read_bytes())
        Path(self.args.output_dir, f"log-{len(seen)}.txt").write_text(str(arguments[0])[:20])
        seen.append((self.args.output_dir, sorted({*os.listdir(step)} - {"tensorbundle.checksums.json"})))

    results, theirs = [], type("Theirs", (stock,), {method: override})
    for cls in (theirs, type("Both", (bundle.transformers.TrainerMixin, theirs), {})):
        trained(runs.trainer("run", cls, save_total_limit=2))
        names = sorted(name for name in files("run") if "checksums" not in name)
        results.append((seen.copy(), names, dict(bundle.load("run/checkpoint-8/copy.bin"))))
        assert ops.verify("run").ok
        shutil.rmtree("run"), seen.clear()
    assert_same(*results)


def test_a_subclass_that_dies_in_a_save_loses_no_step(runs):
    class Dying(runs.Ours):
        def _save_rng_state(self, folder):
            if self.state.global_step == 4:
                shutil.copytree("run", "image")
            super()._save_rng_state(folder)

    expected = trained(runs.trainer("run"))
    trained(runs.trainer("run", Dying), "run/checkpoint-2")
    assert not ops.verify("image/checkpoint-4").ok
    assert_same(trained(runs.trainer("image"), "image/checkpoint-4"), expected)


@pytest.mark.parametrize("by", ["callback", "subclass"])
def test_what_a_hook_adds_to_a_step_reaches_the_mirror(runs, by):
    def add_file(args, state):
        time.sleep(0.2)
        Path(args.output_dir, f"checkpoint-{state.global_step}", "ema.json").write_text("{}")

    class Adding(need("transformers").TrainerCallback):
        def on_save(self, args, state, control, **_):
            add_file(args, state)

    class Subclass(runs.Ours):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            add_file(self.args, self.state)

    options = {"callbacks": [Adding()]} if by == "callback" else {"cls": Subclass}
    trained(runs.trainer("run", mixin={"mirror": "far"}, **options))
    assert all(Path(f"far/checkpoint-{number}/ema.json").exists() for number in (2, 4, 6, 8))
    assert ops.verify("far").ok


def test_a_run_that_is_started_again_by_mistake_keeps_its_steps(runs):
    options = {"save_total_limit": 2, "mixin": {"mirror": "far"}, "max_steps": 12}
    with pytest.warns(bundle.Notice, match="nor its mirror has a step"):
        trained(runs.trainer("run", **options), True)
    with pytest.warns(bundle.Notice, match="to go on from step 12"), pytest.raises(KeyboardInterrupt):
        trained(runs.trainer("run", callbacks=[at_step(7, interrupt)], **options))
    assert numbers_in("run")[-3:] == [6, 10, 12] and numbers_in("far")[-2:] == [10, 12]


def test_the_mirror_gets_the_last_step_before_the_trainer_deletes_it(runs, monkeypatch):
    steps = need("bundle._training.foreign_steps")
    monkeypatch.setattr(steps, "copy", lambda *given, copy=steps.copy: time.sleep(0.5) or copy(*given))
    options = runs.BEST | {"save_total_limit": 1, "greater_is_better": False}
    trained(runs.trainer("run", mixin={"mirror": "far"}, **options))
    (best,) = numbers_in("run")
    assert best < 8 and sorted(os.listdir("far")) == [f"checkpoint-{best}", "checkpoint-8"]
