"""The verbs by job, each with the line and the example that its help shows."""

from typing import NamedTuple


class Verb(NamedTuple):
    summary: str
    example: str


JOBS = {
    "Look": {
        "ls": Verb("List the tensors, or show the model as a tree.", "ls model --depth 3"),
        "show": Verb("Show one tensor's values, statistics and slices.", "show model encoder/kernel"),
        "diff": Verb("Compare two checkpoints.", "diff run/ckpt-100 run/ckpt-200 --depth 2"),
        "verify": Verb("Check every checksum.", "verify run --finite"),
        "code": Verb("Print a TorchScript file's methods.", "code scripted.pt"),
    },
    "Write": {
        "merge": Verb("Join the parts that workers wrote.", "merge parts/0 parts/1 -o model"),
        "convert": Verb(
            "Edit a checkpoint, or change its format.", "convert run --cast bf16 -o model.safetensors"
        ),
        "average": Verb("Average checkpoints, or a run's last steps.", "average run --last 3 -o mean"),
        "combine": Verb(
            "Blend fine-tunes, by flags or by a recipe.",
            "combine code math --base base --method ties -o out/",
        ),
        "extract": Verb(
            "Make a LoRA adapter from a fine-tune.", "extract tuned --base base --rank 16 -o adapter/"
        ),
    },
    "Look after a run": {
        "steps": Verb("List a run's steps and chart its metrics.", "steps run"),
        "cp": Verb("Copy a run, and verify the copy.", "cp run s3://bucket/run"),
        "rm": Verb("Delete steps.", "rm run 100 200"),
        "prune": Verb("Delete a run's older steps.", "prune run --keep 3 --dry-run"),
    },
}
VERBS = {name: verb for verbs in JOBS.values() for name, verb in verbs.items()}
