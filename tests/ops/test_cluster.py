import json
import os
import pickle
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle import ops
from bundle.ops._merging.methods import METHODS
from tests.support.oracles import need
from tests.support.samples import DATA, files, flip
from tests.support.servers import LOOPBACK


@pytest.fixture
def inputs(here):
    for seed in range(2):
        rng = np.random.default_rng(seed)
        bundle.save(
            f"in{seed}", {"step": seed, **{f"w{n}": rng.random(1 << 20) for n in range(6)}}, durable=False
        )
    bundle.save("local", ops.average(["in0", "in1"]), durable=False)
    return ["in0", "in1"]


class Retrying(ThreadPoolExecutor):
    """Runs each task twice, and notes how much it carries."""

    largest = 0

    def submit(self, function, *arguments):
        self.largest = max(self.largest, len(pickle.dumps(arguments)))
        return super().submit(lambda: [function(*arguments) for _ in range(2)][1])


def test_tasks_carry_no_data_and_may_be_retried(inputs):
    with Retrying(3) as executor:
        bundle.save("out/m", ops.average(inputs), executor=executor)
    assert 0 < executor.largest < 10_000 and ops.diff("out/m", "local").equal
    assert len(os.listdir("out")) == 8


def test_a_failed_task_commits_nothing(inputs):
    flip("in0" + DATA, 30 << 20)
    with ThreadPoolExecutor(3) as executor, pytest.raises(bundle.CorruptError, match="'w3'"):
        bundle.save("out/m", ops.average(inputs), executor=executor)
    assert files("out") == {}


def test_the_missing_extra_is_named(here, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert (
        "tensorbundle[distributed]"
        in cli("verify", "m", "--scheduler", f"tcp://{LOOPBACK}:1", exits=1).stderr
    )


@pytest.fixture(scope="module")
def cluster():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": LOOPBACK,
        "dashboard_address": f"{LOOPBACK}:0",
    }
    with need("distributed").LocalCluster(**options) as started:
        yield started


def test_dask_averages_while_a_worker_is_killed(cluster, inputs, cli, here):
    def die_in_the_first_write(marker):
        from bundle._storage.backends import local

        write = local._LocalWriteFile.write_at

        def write_then_die(file, offset, data):
            write(file, offset, data)
            if offset and not os.path.exists(marker):
                Path(marker).write_text(str(time.time()))
                os.kill(os.getpid(), signal.SIGKILL)

        local._LocalWriteFile.write_at = write_then_die

    with cluster.get_client() as client:
        client.run(die_in_the_first_write, str(here / "killed"), workers=list(client.nthreads())[:1])
    cli("average", *inputs, "-o", "out/m", "--scheduler", cluster.scheduler_address)
    assert Path("killed").exists() and ops.diff("out/m", "local").equal and len(os.listdir("out")) == 8


def test_dask_converts_and_verifies_as_a_local_run_does(cluster, inputs, cli):
    remote = "--scheduler", cluster.scheduler_address
    for folder, flags in (("there", remote), ("here", ())):
        cli("convert", "in0", "-o", f"{folder}/m", "--cast", "bfloat16", "--max-shard-size", "1MiB", *flags)
    assert files("there") == files("here")
    flip("in0" + DATA, 30 << 20)
    reports = [json.loads(cli("verify", "in0", "--json", *flags, exits=1).stdout) for flags in (remote, ())]
    assert reports[0] == reports[1] and list(reports[0]["in0"]["bad_tensors"]) == ["w3"]


def test_a_second_verify_reads_the_data_again(cluster, inputs):
    with cluster.get_client() as client:
        executor, tasks = client.get_executor(), []
        submit = executor.submit
        # Holding a task's future keeps its result on the cluster, for an equal task to get.
        executor.submit = lambda *call: (tasks.append(client.submit(*call)), submit(*call))[1]
        assert ops.verify("in0", executor=executor).ok
        flip("in0" + DATA, 30 << 20)
        assert list(ops.verify("in0", executor=executor).bad_tensors) == ["w3"]


@pytest.mark.parametrize("name", METHODS)
def test_every_merge_method_runs_on_workers(cluster, here, name):
    rng, method = np.random.default_rng(0), METHODS[name]
    for model in ("base", "a", "b"):
        bundle.save(model, {"w": rng.random((300, 500), np.float32)}, durable=False)
    recipe = {
        "merge_method": name,
        "parameters": {"weight": 0.6, "density": 0.5, "t": 0.3},
        "models": [{"model": own} for own in "ab"[: int(min(2, method.models[1]))]],
        **({} if method.base == "member" else {"base_model": "base"}),
    }
    with cluster.get_client() as client:
        bundle.save("there", ops.recipe(recipe), executor=client.get_executor(), max_shard_size=200_000)
    assert ops.diff("there", ops.recipe(recipe)).equal


def test_merging_on_workers_equals_a_local_run(cluster, inputs, cli):
    flags = "--base", "in0", "--method", "dare_ties", "--density", "0.5"
    cli("combine", "in1", *flags, "-o", "there", "--scheduler", cluster.scheduler_address)
    with cluster.get_client() as client:
        bundle.save("negated", ops.map(lambda _, w: -w, "there"), executor=client.get_executor())
    expected = ops.combine(["in1"], base="in0", method="dare_ties", density=0.5)
    assert ops.diff("there", expected).equal and np.array_equal(bundle.open("negated")["w2"], -expected["w2"])
