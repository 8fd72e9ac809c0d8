"""DCP folders, whole pickled models, other trainers' files, and formats that are not read."""

import json
import os
from argparse import Namespace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import bundle
from tests.support.models import pretrained, tiny
from tests.support.oracles import need
from tests.support.samples import assert_same, flip, python

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

FSDP_RUN = """
import os, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from tests.support.models import tiny

def run(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=3)
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (3,)))
    weights, optimizer = get_state_dict(model, torch.optim.Adam(model.parameters(), lr=0))
    dcp.save({"model": weights, "optimizer": optimizer, "step": 100}, checkpoint_id="step-100")
    dist.destroy_process_group()

torch.set_num_threads(1)
model = tiny("llama")
torch.multiprocessing.start_processes(run, nprocs=3, start_method="fork")
"""


def test_one_command_makes_a_model_of_an_fsdp_runs_step(torch, here, cli):
    model = tiny("llama")
    python("-c", FSDP_RUN)
    found = bundle.load("step-100")
    assert found["step"] == 100 and found["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.999)
    assert len(bundle.open("step-100").info("model.lm_head.weight").slices) == 3
    model.config.save_pretrained("model")
    cli("convert", "step-100", "--include", "model.*", "--rename", r"^model\.=", "-o", "model/")
    assert_same(pretrained("model").state_dict(), model.state_dict())
    assert_same(
        bundle.load("step-100", into={"model": tiny("llama", 1)}, strict=False)["model"].state_dict(),
        model.state_dict(),
    )

    shard = Path("step-100/__1_0.distcp")
    assert "DCP" in cli("ls", shard, exits=1).stderr
    flip(shard, shard.read_bytes().index(model.lm_head.weight[14].detach().numpy().tobytes()))
    assert "lm_head.weight" in cli("verify", "step-100", exits=1).stdout
    shard.unlink()
    assert shard.name in cli("verify", "step-100", exits=1).stdout


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_whole_pickled_model(torch, here, cli, is_zip):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    torch.save(model, "m.pt", _use_new_zipfile_serialization=is_zip)
    assert "_modules/0/_parameters/weight" in bundle.open("m.pt")
    cli("convert", "m.pt", "--readable-names", "-o", "m.safetensors")
    assert_same(bundle.load("m.safetensors", framework="torch"), model.state_dict())
    os.truncate("m.pt", os.path.getsize("m.pt") - 4)
    cli("verify", "m.pt", exits=1)


@pytest.mark.parametrize("is_zip", [True, False])
def test_unknown_classes_are_carried_from_torch_to_torch(torch, here, cli, is_zip):
    state = {
        "args": Namespace(ratio=Fraction(1, 3), folder=Path("x"), dtype=torch.half),
        "waves": torch.ones(2) * 1j,
    }
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    torch.save(state | {"model": model.state_dict()}, "m.ckpt", _use_new_zipfile_serialization=is_zip)
    cli(
        "convert",
        "m.ckpt",
        "-o",
        "m.ckpt",
        "--force",
        "--cast",
        "float16",
        "--rename",
        r"^model/0\.=model/norm.",
    )
    found = torch.load("m.ckpt", weights_only=False)
    assert (
        os.listdir() == ["m.ckpt"]
        and found["args"] == state["args"]
        and found["model"]._metadata["norm"] == {"version": 2}
    )
    assert found["model"]["norm.weight"].dtype == torch.half
    bundle.save("again", {"waves": bundle.open("m.ckpt")["waves"]})
    assert bundle.load("again")["waves"].tolist() == [1j, 1j]


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_from_an_average_and_through_links(torch, here, cli):
    lightning = need("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, ratio):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit(epochs, folder, plugins=(), ratio=Fraction(1, 3), **options):
        keeping = lightning.pytorch.callbacks.ModelCheckpoint(
            folder, "{epoch}", "loss", save_top_k=2, save_last="link"
        )
        trainer = lightning.Trainer(
            max_epochs=epochs, callbacks=[keeping], logger=False, plugins=list(plugins)
        )
        trainer.fit(
            task := Task(ratio), torch.utils.data.DataLoader(torch.ones(2, 2)), weights_only=False, **options
        )
        return task

    fit(2, "run")
    steps = ["run/epoch=0.ckpt", "run/epoch=1.ckpt"]
    assert "--format" in cli("average", *steps, "-o", "new.ckpt", exits=1).stderr
    cli("average", *steps, "-o", "mean.ckpt", "--format", "torch")
    mean = sum(torch.load(step, weights_only=False)["state_dict"]["layer.bias"] for step in steps) / 2
    assert Task.load_from_checkpoint("mean.ckpt", weights_only=False).layer.bias == mean
    assert fit(3, "run", ckpt_path="mean.ckpt").global_step == 6

    task = fit(2, "ours", [bundle.lightning.CheckpointIO()], 0.5)
    cli("convert", "ours/last.ckpt", "-o", "last.ckpt", "--format", "torch")
    assert Task.load_from_checkpoint("last.ckpt").layer.bias == task.layer.bias
    os.rename("ours/epoch=1.ckpt", "alone.ckpt")
    assert Task.load_from_checkpoint("alone.ckpt").layer.bias == task.layer.bias


@pytest.mark.parametrize("form", ["torch", "safetensors"])
def test_a_file_keeps_its_format_under_any_name(here, form):
    bundle.save("x.ckpt", {"w": np.zeros(1)}, format=form)
    start = Path("x.ckpt").read_bytes()[:4]
    bundle.save("x.ckpt", {"w": np.ones(1)})
    assert (
        os.listdir() == ["x.ckpt"]
        and Path("x.ckpt").read_bytes()[:4] == start
        and bundle.load("x.ckpt")["w"] == 1
    )
    with pytest.raises(bundle.BundleError, match="would hide"):
        bundle.save("x.ckpt", {}, format="bundle")


def test_a_sound_file_of_another_format_is_named(here):
    Path("model").write_bytes(b"GGUF\3" + bytes(30)), Path("m.onnx").write_bytes(b"\x08\x07\x12\x07pytorch")
    for path, name in {"model": "GGUF", "m.onnx": "ONNX"}.items():
        with pytest.raises(bundle.UnsupportedError, match=f"is .*{name}"):
            bundle.open(path)


def test_looking(torch, here, cli):
    for name, value in (("a", 1.0), ("b", 2.0)):
        bundle.save(name, {"net": {"w": np.ones(2), "b": np.full(2, value)}, "tag": name}, object_graph=True)
        torch.save({"w": torch.ones(1), "ratio": Fraction(int(value))}, f"{name}.pt")
    assert "net/b" not in (listing := cli("ls", "a", "--exclude", "net/b*").stdout) and "tag" in listing
    assert "'a'" in cli("show", "a", "tag").stdout
    assert json.loads(cli("show", "a", "net/w", "--json").stdout)["shape"] == [2]
    cli("diff", "a", "b", "--include", "net/w*"), cli("diff", "a", "b", "--exclude", "net/b*", exits=1)
    assert "ratio" in cli("diff", "a.pt", "b.pt", exits=1).output
    bundle.save("large", {f"w{n}": np.full(1, 1e30) for n in range(100)})
    notices = cli("convert", "large", "-o", "half", "--cast", "float16", exits=1).stderr
    assert notices.count("\n") < 45 and "60 more" in notices
