"""Real training on a GPU. A resumed run must equal an unbroken one. Without a GPU, these tests skip."""

import itertools
import os
import subprocess
import sys

import pytest

import bundle
from tests.support.oracles import ROOT, need

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def gpu(torch, here, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    return torch.device("cuda")


def same(torch, found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0, check_device=False)


def network(torch, seed, device):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(512, 2048), torch.nn.BatchNorm1d(2048), torch.nn.Dropout()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(2048, 512)).to(device)


@pytest.mark.parametrize("manager", [{}, {"incremental": True}, {"blocking": True}], ids=str)
@pytest.mark.parametrize("adam", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_a_mixed_precision_loop_resumes(torch, gpu, adam, manager):
    def run(folder, last, seed):
        model = network(torch, seed, gpu)
        optimizer, scaler = torch.optim.AdamW(model.parameters(), **adam), torch.amp.GradScaler(gpu.type)
        noise = torch.Generator(gpu).manual_seed(seed)
        state = {"model": model, "adam": optimizer, "scaler": scaler, "noise": noise}
        state["random"] = bundle.RandomStates()
        with bundle.CheckpointManager(folder, **manager) as steps:
            found = steps.restore(into=state)
            for step in range(found.step + 1 if found else 1, last + 1):
                optimizer.zero_grad()
                with torch.autocast(gpu.type, torch.float16):
                    loss = model(torch.randn(64, 512, generator=noise, device=gpu)).square().mean()
                scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
                steps.save(step, state, {"loss": loss})
        return model.state_dict(), optimizer.state_dict()["state"], scaler.get_scale()

    expected = run("straight", 6, 0)
    run("broken", 3, 0)
    found = run("broken", 6, 1)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_captured_graph_goes_on_from_a_restored_state(torch, gpu):
    """A graph holds addresses, so a restore must fill the optimizer's own tensors, and its rate."""
    model, batch = network(torch, 0, gpu).eval(), torch.randn(64, 512, device=gpu)
    optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(1e-3, device=gpu), capturable=True)

    def train():
        model(batch).square().mean().backward()
        optimizer.step()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        train()
    torch.cuda.synchronize()
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        train()
    state, ends = {"model": model, "adam": optimizer}, []
    with bundle.CheckpointManager("run") as manager:
        graph.replay(), manager.save(1, state)
        for _ in range(2):
            graph.replay(), graph.replay()
            ends.append({key: value.clone() for key, value in model.state_dict().items()})
            optimizer.param_groups[0]["lr"].mul_(2)
            manager.restore(into=state)
    same(torch, *ends)


def test_a_graph_is_captured_while_a_step_is_written(torch, gpu):
    """During a capture, most CUDA calls are errors on any thread."""
    state = {f"w{number}": torch.randn(1 << 24, device=gpu) for number in range(8)}
    expected, count = {key: value.cpu() for key, value in state.items()}, torch.zeros((), device=gpu)
    with bundle.CheckpointManager("run", incremental=True) as manager:
        manager.save(1, state)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            count += 1
            manager.wait()
    graph.replay()
    same(torch, bundle.load("run"), expected)
    assert count == 1


@pytest.mark.parametrize("name", ["m", "m.pt", "m.safetensors", "run"])
def test_every_dtype_and_layout_comes_back(torch, gpu, either_size, name):
    def tensors(seed):
        torch.manual_seed(seed)
        kinds = ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "int64", "bool"]
        made = {kind: (9 * torch.randn(301, 777, device=gpu)).to(getattr(torch, kind)) for kind in kinds}
        made["odd"] = torch.randn(1_000_003, device=gpu).half()[1:]
        made["strided"] = torch.randn(3000, 3000, device=gpu)[::2, 1::3]
        made["turned"] = torch.randn(5000, 7000, device=gpu).T
        made["channels"] = torch.randn(64, 64, 9, 9, device=gpu).to(memory_format=torch.channels_last)
        made["conjugate"] = torch.randn(400, 400, dtype=torch.complex64, device=gpu).conj()
        return made | {"scalar": torch.randn((), device=gpu), "empty": torch.ones(0, 3, device=gpu)}

    def bits(state):
        plain = {key: value.resolve_conj().contiguous().reshape(-1) for key, value in state.items()}
        return {key: value.view(torch.uint8) for key, value in plain.items()}

    if name == "run":
        with bundle.CheckpointManager(name) as manager:
            manager.save(1, tensors(0))
    else:
        bundle.save(name, tensors(0))
    same(torch, bits(bundle.load(name, framework="torch")), bits(tensors(0)))
    same(torch, bits(bundle.load(name, into=tensors(1))), bits(tensors(0)))


@pytest.mark.parametrize("is_turned", [False, True])
def test_a_save_and_a_restore_take_little_of_the_gpus_memory(torch, gpu, is_turned):
    weight = torch.randn(16_384, 16_384, device=gpu)
    state = {"w": weight.T if is_turned else weight}
    torch.cuda.reset_peak_memory_stats()
    before, extra = torch.cuda.memory_allocated(), {}
    with bundle.CheckpointManager("run") as manager:
        jobs = {
            "manager": lambda: manager.save(1, state),
            "save": lambda: bundle.save("m", state),
            "restore": lambda: manager.restore(into=state),
        }
        for name, job in jobs.items():
            torch.cuda.reset_peak_memory_stats()
            job()
            extra[name] = torch.cuda.max_memory_allocated() - before
    assert max(extra.values()) <= weight.nbytes // 8, extra


def test_closing_a_manager_unlocks_its_memory(torch, gpu):
    def locked():
        return torch.cuda.host_memory_stats()["allocated_bytes.current"]

    with bundle.CheckpointManager("run") as manager:
        manager.save(1, {"w": torch.ones(1 << 27, device=gpu)})
        assert locked() >= 1 << 29
    assert locked() < 1 << 26


def test_fsdp2_resumes_over_nccl(torch, gpu, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    shard = need("torch.distributed.fsdp").fully_shard

    def run(folder, last, seed):
        model = shard(network(torch, seed, gpu))
        optimizer = torch.optim.AdamW(model.parameters())
        state = {"model": model, "adam": optimizer, "random": bundle.RandomStates()}
        with bundle.CheckpointManager(folder) as manager:
            found = manager.restore(into=state)
            for step in range(found.step + 1 if found else 1, last + 1):
                model(torch.randn(64, 512, device=gpu)).square().mean().backward()
                optimizer.step(), optimizer.zero_grad(), manager.save(step, state)
        return [parameter.full_tensor() for parameter in model.parameters()]

    torch.distributed.init_process_group("nccl", f"file://{os.path.abspath('store')}", rank=0, world_size=1)
    try:
        expected, _ = run("straight", 4, 0), run("broken", 2, 0)
        same(torch, run("broken", 4, 1), expected)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_trainer_resumes(torch, gpu, precision):
    stock, trainers = need("transformers").Trainer, need("tests.training.trainers")

    def trained(folder, cls, resume=None):
        trainer = trainers.trainer(folder, cls, use_cpu=False, **{precision: True})
        trainer.train(resume_from_checkpoint=resume)
        assert trainer.model.device.type == gpu.type
        return trainer.model.state_dict()

    expected = trained("stock", stock)
    same(torch, trained("ours", trainers.Ours), expected)
    for cls in (stock, trainers.Ours):
        same(torch, trained("again", cls, "ours/checkpoint-4"), expected)


def test_a_deepspeed_engine_resumes(torch, gpu, monkeypatch):
    """In one test, since DeepSpeed remembers its first process group."""
    settings = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "NCCL_SOCKET_IFNAME": "lo"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    deepspeed = need("deepspeed")

    def run(folder, last, seed, zero):
        config = {
            "train_micro_batch_size_per_gpu": 64,
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
        }
        model = network(torch, seed, gpu)
        optimizer, half = (
            torch.optim.AdamW(model.parameters()),
            {"fp16": {"enabled": True, "loss_scale_window": 2}},
        )
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config | half)[0]
        state = {"engine": engine, "random": bundle.RandomStates()}
        with bundle.CheckpointManager(folder) as manager:
            manager.restore(into=state)
            while engine.global_steps < last:
                engine.backward(engine(torch.randn(64, 512, device=gpu).half()).float().square().mean())
                engine.step(), manager.save(engine.global_steps, state)
        assert engine.skipped_steps < last
        return engine(torch.ones(64, 512, device=gpu).half().cumsum(0)).detach()

    torch.distributed.init_process_group("nccl", f"file://{os.path.abspath('store')}", rank=0, world_size=1)
    try:
        for at, (stage, offload) in enumerate(itertools.product((1, 2, 3), (None, {"device": "cpu"}))):
            zero = {"stage": stage, "offload_optimizer": offload}
            expected, _ = run(f"straight{at}", 9, 0, zero), run(f"broken{at}", 5, 0, zero)
            same(torch, run(f"broken{at}", 9, 1, zero), expected)
    finally:
        torch.distributed.destroy_process_group()


JAX_LOOP = """
import bundle, jax, numpy as np
assert jax.default_backend() == "gpu"
advance = jax.jit(lambda state: jax.tree.map(lambda value: value + 1, state), donate_argnums=0)
state = {"w": jax.numpy.zeros((4096, 4096)), "half": jax.numpy.zeros(77, "bfloat16")}
with bundle.CheckpointManager("run", max_to_keep=5) as manager:
    for step in range(1, 6):
        manager.save(step, state := advance(state))
    for step in range(1, 6):
        for value in manager.restore(step, into=dict(state)).state.values():
            assert value.device.platform == "gpu" and (np.asarray(value) == step).all()
"""


def test_jax_may_donate_its_arrays_after_a_save(gpu):
    need("jax")
    settings = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    settings["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    subprocess.run([sys.executable, "-c", JAX_LOOP], env=os.environ | settings, check=True)
