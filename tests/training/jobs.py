"""Runs a job's ranks as forks of this process, and kills them at a random moment."""

import multiprocessing
import multiprocessing.connection
import os
import random
import time

import torch
import torch.distributed as dist

from tests.support.servers import LOOPBACK, free_ports

_FORKS = multiprocessing.get_context("fork")
is_training = None  # An event for each job, which its ranks set.
_rng = random.Random(0)


def _rank(job, rank, size, port, arguments):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({k: str(v) for k, v in place.items()}, MASTER_ADDR=LOOPBACK, MASTER_PORT=str(port))
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    job(*arguments)
    dist.barrier()


def launch(size, job, *arguments, kill_within=None):
    """With `kill_within`, it is killed up to that many seconds after it has begun to train."""
    global is_training
    is_training, (port,) = _FORKS.Event(), free_ports(1)
    ranks = [_FORKS.Process(target=_rank, args=(job, rank, size, port, arguments)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    try:
        if kill_within is not None:
            while not is_training.wait(0.01) and all(rank.is_alive() for rank in ranks):
                pass
            time.sleep(_rng.uniform(0, kill_within))
            assert not any(rank.exitcode for rank in ranks)
            return
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            assert multiprocessing.connection.wait(running, 120), "the job hangs"
            assert not any(rank.exitcode for rank in ranks)
        assert not any(rank.exitcode for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill(), rank.join()


def expect_equal(first, second, tolerance=0):
    """The results that two jobs have saved."""
    torch.testing.assert_close(*map(torch.load, (first, second)), atol=tolerance, rtol=tolerance)


def as_if_on_gpus():
    """accelerate offers its strategies only to accelerators, though they run on processors too."""
    import accelerate

    state = accelerate.state.PartialState
    state._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_GPU)
    state.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    torch.cuda.set_device = lambda _: None
