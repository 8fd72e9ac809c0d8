"""Tensors on an accelerator: on a stand-in always, and on a GPU if there is one."""

import contextlib

import numpy as np
import pytest

import bundle
from bundle._core import batching
from tests.support.oracles import need
from tests.support.samples import assert_same


class Gpu:
    """Its tensors are made on a side stream, behind slow work, so that a copy on another stream is wrong."""

    def __init__(self, torch):
        self._torch, self._device = torch, torch.accelerator.current_accelerator()

    def put(self, tensor):
        here = tensor.to(self._device)
        slow, result = self._torch.ones(4096, 4096, device=self._device), self._torch.zeros_like(here)
        for _ in range(8):
            slow = slow @ slow
        return result.copy_(here)

    def get(self, tensor):
        return tensor.cpu()


@pytest.fixture(params=["stand-in", "stand-in that cannot pin", "gpu"])
def device(request, torch, monkeypatch):
    for module in ("_core.batching", "_frameworks.torch_devices"):
        monkeypatch.setattr(need(f"bundle.{module}"), "HOST_COPIES", 4 << 20)
    monkeypatch.setattr(need("bundle._state.restore.filling"), "_HELD_SIZE", 0)
    if request.param == "gpu" and not torch.accelerator.is_available():
        pytest.skip("needs a GPU")
    with torch.Stream() if request.param == "gpu" else contextlib.nullcontext():
        yield (
            Gpu(torch)
            if request.param == "gpu"
            else need("tests.support.device").Device(monkeypatch, request.param == "stand-in")
        )


def tensors(torch, seed=0):
    torch.manual_seed(seed)
    made = {f"layer{n}": torch.randn(700, 600) for n in range(6)} | {"large": torch.randn(3, 700, 700)}
    return made | {
        "half": torch.randn(501, 333).bfloat16(),
        "turned": torch.randn(400, 500).T,
        "small": torch.randint(99, (5,)),
        "flag": torch.tensor(seed == 0),
        "empty": torch.zeros(0, 3),
    }


def is_overlapped(device):
    return bool(getattr(device, "pinned", None))


@pytest.mark.parametrize("name", ["m", "m.pt", "m.safetensors"])
def test_a_plain_save_streams_through_small_buffers(torch, device, here, name):
    expected = tensors(torch)
    bundle.save(name, {key: device.put(own) for key, own in expected.items()} | {"cpu": expected["large"]})
    torch.testing.assert_close(
        bundle.load(name, framework="torch"), expected | {"cpu": expected["large"]}, atol=0, rtol=0
    )
    if is_overlapped(device):
        assert device.blocking_bytes == 0 and max(device.pinned) <= 4 << 20


@pytest.mark.parametrize("incremental", [False, True])
def test_a_snapshot_is_whole_when_save_returns(torch, device, here, incremental):
    state = {key: device.put(own) for key, own in tensors(torch).items()}
    size, expected = sum(own.nbytes for own in state.values()), []
    state["tied"] = state["layer0"]
    with bundle.CheckpointManager("run", max_to_keep=4, incremental=incremental) as manager:
        for step in range(4):
            manager.save(step, state)
            expected.append({key: device.get(own).clone() for key, own in state.items()})
            state["layer0"] += 1
            state["small"] += 1
        for step in range(4):
            torch.testing.assert_close(manager.restore(step).state, expected[step], atol=0, rtol=0)
    if is_overlapped(device) and not incremental:
        assert (device.blocking_bytes, device.started_bytes) == (0, 4 * size)
        locked = sum(1 << (asked - 1).bit_length() for asked in device.pinned)  # As torch rounds them.
        assert size <= locked < 1.2 * size and device.releases == 1


def test_a_restore_has_landed_when_it_returns(torch, device, here):
    bundle.save("m", expected := tensors(torch))
    template = {key: device.put(own) for key, own in tensors(torch, 1).items()}
    bundle.load("m", into=template)
    torch.testing.assert_close(
        {key: device.get(own) for key, own in template.items()}, expected, atol=0, rtol=0
    )
    if is_overlapped(device):
        assert (
            device.pinned == [batching.HOST_COPIES] * 2 and device.blocking_bytes == expected["large"].nbytes
        )


def stand_in(monkeypatch, **options):
    return need("tests.support.device").Device(monkeypatch, **options)


@pytest.mark.parametrize("kind", ["mps", "cuda"])
def test_pinned_memory_that_is_on_the_device_is_not_used(torch, here, monkeypatch, either_size, kind):
    device, expected = stand_in(monkeypatch, kind=kind, pins_on_device=True), tensors(torch)
    with bundle.CheckpointManager("run") as manager:
        manager.save(1, {key: device.put(own) for key, own in expected.items()})
    template = bundle.load("run", into={key: device.put(own) for key, own in tensors(torch, 1).items()})
    for found in (bundle.load("run"), {key: device.get(own) for key, own in template.items()}):
        torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_on_a_mac_only_views_of_one_buffer_share_memory(torch, here, monkeypatch):
    device = stand_in(monkeypatch, kind="mps")
    bundle.save("m", {"a": torch.ones(2000), "b": torch.zeros(2000)})
    whole = device.put(torch.zeros(4000))
    bundle.load("m", into={"a": whole[:2000], "b": whole[2000:]})
    assert device.get(whole).sum() == 2000
    with pytest.raises(bundle.MismatchError, match="share memory"):
        bundle.load("m", into={"a": whole[:2000], "b": whole[1000:3000]})


def test_a_copy_that_stays_on_the_device_is_refused(torch, here, monkeypatch):
    tensor = stand_in(monkeypatch, kind="mps").put(torch.ones(3))
    monkeypatch.setattr(type(tensor), "to", lambda self, *_, **__: self, raising=False)
    with pytest.raises(bundle.UnsupportedError, match="gave memory on mps"):
        bundle.save("m", {"w": tensor})


@pytest.mark.parametrize("incremental", [False, True])
def test_no_thread_makes_a_context_on_another_device(torch, here, monkeypatch, incremental):
    device = stand_in(monkeypatch, index=3)
    state = {key: device.put(own) for key, own in tensors(torch).items()}
    bundle.save("m", state)
    with bundle.CheckpointManager("run", blocking=True, incremental=incremental) as manager:
        manager.save(1, state), manager.save(2, state), manager.restore(into=state)
    assert device.contexts == {3}


def test_jax_starts_all_its_copies_before_it_waits(jax, here, monkeypatch):
    adapter, events = type(need("bundle._frameworks.for_jax").ADAPTER), []
    start_copy = adapter.start_copy

    def noted(self, tensor):
        finish = start_copy(self, tensor)
        events.append("start")
        return lambda: events.append("wait") or finish()

    monkeypatch.setattr(adapter, "is_on_device", lambda *_: True)
    monkeypatch.setattr(adapter, "start_copy", noted)
    for size in (5, 100_000):
        state = {f"w{n}": jax.numpy.arange(size) + n for n in range(3)}
        with bundle.CheckpointManager(f"run{size}") as manager:
            manager.save(1, state)
        bundle.save("m", state)
        assert events == (["start"] * 3 + ["wait"] * 3) * 2
        for path in ("m", f"run{size}"):
            assert_same(
                bundle.load(path, framework="numpy"), {key: np.asarray(own) for key, own in state.items()}
            )
        events.clear()
