"""Write tests/fixtures/torch: files of torch's own, which seed the fuzzer where torch is not installed."""

import argparse
import os
from fractions import Fraction
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

(folder := Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "torch").mkdir()
os.chdir(folder)  # A DCP's metadata holds the path that it was given.
dcp.save({"model": {"w": torch.ones(2, 2)}, "steps": [3]}, checkpoint_id="dcp")
state = {"args": argparse.Namespace(ratio=Fraction(1, 3), tags={"a"}), "model": torch.nn.Linear(1, 1)}
torch.save(state, "classes.pt")
# A module would bring the path of its source file along.
torch.save(state | {"model": torch.ones(1)}, "legacy.pt", _use_new_zipfile_serialization=False)
