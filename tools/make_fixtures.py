"""Write tests/fixtures/vN, for a new version N of the nested-state record: make_fixtures.py N

A folder that exists stands for what users have stored, so it is never written again.
"""

import sys
from pathlib import Path

import jax
import torch

import bundle

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))
from tests.support.stored_state import METRICS, TENSORS_ONLY, every_node, nodes_of_version_2  # noqa: E402

folder = ROOT / "tests" / "fixtures" / f"v{int(sys.argv[1])}"
folder.mkdir(parents=True)
bundle.save(folder / "nested", every_node())
bundle.save(folder / "nested.pt", every_node())
bundle.save(folder / "nested.safetensors", TENSORS_ONLY)
bundle.save(folder / "graph", TENSORS_ONLY | {"step": 3}, object_graph=True)
with bundle.CheckpointManager(folder / "steps") as manager:
    manager.save(7, TENSORS_ONLY, METRICS)
bundle.save(folder / "later", nodes_of_version_2())
bundle.save(folder / "later.pt", nodes_of_version_2() | {"tied": None, "stream": None})
named = [torch.float16, torch.device("cuda:1"), torch.Size([2, 3])]
bundle.save(folder / "kinds", {"named": named, "weak": jax.numpy.asarray(1.0), "bytes": bytes(1 << 20)})
with bundle.CheckpointManager(folder / "rolled-back", incremental=True, max_to_keep=4) as manager:
    for step in (1, 2, 3, 9):
        manager.save(step, TENSORS_ONLY | {"step": step})
    manager.save(4, manager.restore(3).state)
