import inspect
import json

import pytest

import bundle
from bundle.pytorch import ArgumentDef, methods
from tests.support.samples import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*(Lite|lite)")


@pytest.fixture
def module(torch, here):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(2, 2), torch.nn.LayerNorm(2)
            self.register_buffer("from", torch.ones(1))

        def forward(self, x, scale: float = 2.5, mask: torch.Tensor | None = None):
            if mask is not None:
                x = torch.add(x, mask, alpha=2)
            return self.norm(self.linear(x)) * scale, [x.size(0)]

        @torch.jit.export
        def odd(
            self,
            d: dict[str, list[int]],
            text: str = 'a, "b")=é\n',
            pair: tuple[int, bool] = (-1, True),
            low: float = -float("inf"),
        ) -> None:
            print(d, text, pair, low)

    torch.jit.save(torch.jit.script(Net()), "m.pt")
    return torch.jit.load("m.pt")


def test_signatures_equal_torchs_schemas(module):
    found, checked = methods("m.pt"), 0
    for part in module.modules():
        for name in part._c._method_names():
            schema = part._c._get_method(name).schema
            code = found[name if part is module else f"{part._c.qualified_name}.{name}"]
            assert (code.num_inputs, code.num_outputs) == (len(schema.arguments), len(schema.returns))
            assert code.returns == schema.returns[0].type.annotation_str
            assert code.source.startswith(f"def {name}(self") and code.instructions is None
            for ours, theirs in zip(code.arguments, schema.arguments, strict=True):
                default = theirs.default_value if theirs.has_default_value() else inspect.Parameter.empty
                types = theirs.real_type.annotation_str, theirs.type.annotation_str
                assert (ours.name, (ours.type, ours.fake_type), ours.default) == (theirs.name, types, default)
            checked += 1
    assert checked == len(found) == 4


def test_fake_types():
    assert ArgumentDef("x", "Optional[List[SymInt]]").fake_type == "Optional[List[int]]"
    assert (
        ArgumentDef("x", "Tuple[ScalarType, SymFloat, my.Layout]").fake_type == "Tuple[int, float, my.Layout]"
    )


@pytest.mark.parametrize("version", [8, 7, 6, 5, 4])
def test_bytecode(torch, module, version):
    from torch.jit import mobile

    module._save_for_lite_interpreter("8.ptl")
    assert version == 8 or mobile._backport_for_mobile("8.ptl", f"{version}.ptl", version)
    found = methods(f"{version}.ptl")
    code, operators = found["forward"], mobile._get_model_ops_and_info(f"{version}.ptl")
    assert {name for name in ("forward", "odd") for name in found[name].operators} == set(operators)
    if version >= 6:
        assert code.op_to_num_specified_args == {
            name: operators[name].num_schema_args for name in code.operators
        }
    else:
        assert code.op_to_num_specified_args is None
    assert code.instructions[0] == ("STOREN", 1, code.num_inputs) and code.instructions[-1] == ("RET", 0, 0)
    assert code.register_size == max(
        x + max(n - 1, 0) for op, x, n in code.instructions if op.startswith("STORE")
    )
    assert len(code.constant_table) == 1 + max(x for op, x, _ in code.instructions if op == "LOADC")
    assert "List[int]" in code.type_table


def test_a_modules_tensors_and_constants(torch, module):
    with bundle.open("m.pt") as source:
        assert_same(dict(source), {key: tensor.numpy() for key, tensor in module.state_dict().items()})
    frozen = torch.jit.freeze(torch.jit.script(torch.nn.Linear(2, 3).eval()))
    frozen._save_for_lite_interpreter("frozen.ptl")
    weights = sorted(
        (a for a in methods("frozen.ptl")["forward"].constant_table if hasattr(a, "shape")),
        key=lambda a: -a.ndim,
    )
    assert_same(dict(bundle.open("frozen.ptl")), {"CONSTANTS.c0": weights[0], "CONSTANTS.c1": weights[1]})
    assert_same(frozen(torch.zeros(2)).numpy(), weights[1])


def test_the_verb(module, cli):
    module._save_for_lite_interpreter("m.ptl")
    text = cli("code", "m.ptl").stdout
    assert "scale: float = 2.5, mask: Optional[Tensor] = None) -> Tuple[Tensor, List[int]]" in text
    assert "aten::add.Tensor" in text and "bytecode" not in cli("code", "m.pt").stdout
    assert json.loads(cli("code", "m.ptl", "--json").stdout)["forward"]["num_inputs"] == 4
    assert "code" in cli("convert", "m.pt", "-o", "m").stderr
    cli("convert", "m", "-o", "plain.pt")
    assert "not a TorchScript file" in cli("code", "plain.pt", exits=1).stderr
