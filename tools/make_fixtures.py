"""Write tests/fixtures/vN, for a new version N of the nested-state record: make_fixtures.py N

A folder that exists stands for what users have stored, so it is never written again.
"""

import sys
from pathlib import Path

import bundle

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))
from tests.support.stored_state import METRICS, TENSORS_ONLY, every_node  # noqa: E402

folder = ROOT / "tests" / "fixtures" / f"v{int(sys.argv[1])}"
folder.mkdir(parents=True)
bundle.save(folder / "nested", every_node())
bundle.save(folder / "nested.pt", every_node())
bundle.save(folder / "nested.safetensors", TENSORS_ONLY)
bundle.save(folder / "graph", TENSORS_ONLY | {"step": 3}, object_graph=True)
with bundle.CheckpointManager(folder / "steps") as manager:
    manager.save(7, TENSORS_ONLY, METRICS)
