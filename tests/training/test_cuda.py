"""CUDA tensors. These skip wherever there is no GPU, in CI too."""

import pytest

import bundle

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def cuda(torch):
    return torch if torch.cuda.is_available() else pytest.skip("needs a GPU")


def tensors(torch, seed):
    torch.manual_seed(seed)
    large = torch.randn(3000, 700, device="cuda")
    small = {
        "small": large[0, :3].bfloat16(),
        "scalar": large.sum(),
        "empty": large[:0].clone(),
        "mask": large[0] > 0,
    }
    return {"large": large, "tied": large, "strided": (large + 1).T, "host": torch.randn(3), **small}


@pytest.mark.parametrize(
    "options", [{}, {"blocking": True}, {"incremental": True, "keep_finite": True}], ids=str
)
@pytest.mark.parametrize("verify_first", [True, False])
def test_a_step_is_the_state_at_the_call_and_restores_in_place(cuda, here, options, verify_first):
    state, expected, busy = tensors(cuda, 0), {}, cuda.ones(4096, 4096, device="cuda")
    with bundle.CheckpointManager("d", max_to_keep=None, **options) as manager:
        for step in range(4):
            for _ in range(20):  # So that the change below is still queued when `save` is called.
                busy @ busy
            state["large"] += 1
            manager.save(step, state)
            expected[step] = {key: tensor.clone() for key, tensor in state.items()}
            state["large"] *= 2
        for step, saved in expected.items():
            before = dict(target := tensors(cuda, 1))
            manager.restore(step, into=target, verify_first=verify_first)
            assert all(target[key] is before[key] and cuda.equal(target[key], saved[key]) for key in saved)


def test_the_buffers_are_pinned_and_used_again(cuda, here):
    with bundle.CheckpointManager("d") as manager:
        addresses = set()
        for step in range(3):
            manager.save(step, tensors(cuda, step))
            buffer = manager._snapshot._buffers["large"].handle
            addresses.add(buffer.data_ptr())
        assert len(addresses) == 1 and buffer.is_pinned()


def test_a_resumed_run_has_equal_losses(cuda, here):
    def run(folder, stop):
        cuda.manual_seed(0)
        model = cuda.nn.Sequential(
            cuda.nn.Linear(512, 1024), cuda.nn.Dropout(), cuda.nn.Linear(1024, 1)
        ).cuda()
        optimizer, losses = cuda.optim.AdamW(model.parameters(), fused=True), []
        state = {"model": model, "optimizer": optimizer, "random": bundle.RandomStates()}
        with bundle.CheckpointManager(folder) as manager:
            for step in range(found.step + 1 if (found := manager.restore(into=state)) else 0, stop):
                loss = model(cuda.randn(8, 512, device="cuda")).square().mean()
                optimizer.zero_grad(), loss.backward(), optimizer.step(), losses.append(loss.item())
                manager.save(step, state)
        return losses

    assert run("broken", 3) + run("broken", 7) == run("straight", 7)


def test_through_dcp(cuda, here):
    import torch.distributed.checkpoint as dcp

    dcp.save(state := tensors(cuda, 0), storage_writer=bundle.dcp.StorageWriter("m"))
    dcp.load(target := tensors(cuda, 1), storage_reader=bundle.dcp.StorageReader("m"))
    assert all(cuda.equal(target[key], state[key]) for key in state)
