"""A model that has changed resumes with its optimizer. `fresh` and `skip` name what may differ."""

from collections import deque

import pytest

import bundle


def state_of(torch, widths, groups=None, frozen=()):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(3, width) for name, width in widths.items()})
    groups = groups or [[name for name in widths if name not in frozen]]
    settings = [
        {"params": [own for name in names for own in model[name].parameters()], "lr": 0.1 * (at + 1)}
        for at, names in enumerate(groups)
    ]
    return {"model": model, "optimizer": torch.optim.Adam(settings)}


@pytest.fixture
def old(torch, here):
    state = state_of(torch, {"body": 3, "neck": 3, "head": 3})
    sum(parameter.square().sum() for parameter in state["model"].parameters()).backward()
    state["optimizer"].step()
    state["optimizer"].param_groups[0]["lr"] = 0.007
    bundle.save("step", state | {"data": 5})
    return state


def moments(state):
    held = state["optimizer"].state
    return {
        name: held[own]["exp_avg"].tolist()
        for name, own in state["model"].named_parameters()
        if held.get(own)
    }


@pytest.mark.parametrize(
    ("changes", "leeway", "resumed", "rates"),
    [
        (
            {"widths": {"new": 3, "body": 3, "neck": 3, "head": 3}},
            {"fresh": "model/new.*"},
            "body neck head",
            [0.007],
        ),
        ({"widths": {"body": 3, "head": 3}}, {"skip": "model/neck.*"}, "body head", [0.007]),
        ({"widths": {"body": 3, "neck": 3, "head": 7}}, {"fresh": "model/head.*"}, "body neck", [0.007]),
        (
            {"widths": {"body": 3, "neck": 3, "other": 3}},
            {"fresh": "model/other.*", "skip": "model/head.*"},
            "body neck",
            [0.007],
        ),
        ({"widths": {"body": 3, "neck": 3, "head": 3}, "frozen": ["body"]}, {}, "neck head", [0.007]),
        (
            {"widths": {"body": 3, "neck": 3, "head": 3}, "groups": [["head"], ["body", "neck"]]},
            {"fresh": "optimizer/param_groups"},
            "body neck head",
            [0.1, 0.2],
        ),
    ],
    ids=["added", "removed", "resized", "replaced", "frozen", "regrouped"],
)
def test_moments_follow_their_parameters(torch, old, changes, leeway, resumed, rates):
    new = state_of(torch, **changes) | {"data": 0}
    if leeway:
        with pytest.raises(bundle.MismatchError, match=f"pass {next(iter(leeway))}="):
            bundle.load("step", into=new)
    bundle.load("step", into=new, **leeway)
    assert moments(new) == {name: own for name, own in moments(old).items() if name[:4] in resumed.split()}
    assert torch.equal(new["model"]["body"].weight, old["model"]["body"].weight)
    assert [group["lr"] for group in new["optimizer"].param_groups] == rates and new["data"] == 5


def test_a_pattern_excuses_only_what_it_names(torch, old):
    new = state_of(torch, {"body": 3, "neck": 4, "head": 7}) | {"data": 0}
    with pytest.raises(bundle.MismatchError, match="neck"):
        bundle.load("step", into=new, fresh="model/head.*")
    bundle.load("step", into=new, fresh=["model/head.*", "model/neck.*"], skip="data")
    assert new["data"] == 0


def test_a_deque_keeps_its_length(here):
    bundle.save("step", {"losses": deque([1.0, 2.0, 3.0])})
    losses = deque(maxlen=2)
    bundle.load("step", into={"losses": losses})
    assert losses == deque([2.0, 3.0])
