import inspect
from typing import Any

import click

from bundle import pytorch
from bundle._cli import options, output, tables
from bundle._storage import Options


@click.command()
@click.argument("path", type=options.PATH)
@options.as_json
@options.storage_options
def code(path: str, as_json: bool, storage_options: Options) -> None:
    """Print a TorchScript file's signatures, source and bytecode."""
    methods = pytorch.methods(path, storage_options=storage_options)
    if as_json:
        output.say_json({name: _described(method) for name, method in methods.items()})
        return
    for method in methods.values():
        output.say(f"{method.name}({', '.join(map(str, method.arguments))}) -> {method.returns}")
        output.say(
            f"  {output.counted(method.num_inputs, 'input')}, {output.counted(method.num_outputs, 'output')}",
            "",
        )
        output.say(*(f"  {line}" for line in method.source.rstrip("\n").split("\n")), "")
        if method.instructions is not None:
            _print_bytecode(method)
    output.say(output.counted(len(methods), "method"))


def _described(method: pytorch.Code) -> dict[str, Any]:
    arguments = [
        {"name": argument.name, "type": argument.type, "fake_type": argument.fake_type}
        | ({} if argument.default is inspect.Parameter.empty else {"default": repr(argument.default)})
        for argument in method.arguments
    ]
    return {
        **vars(method),
        "arguments": arguments,
        "num_inputs": method.num_inputs,
        "num_outputs": method.num_outputs,
    }


def _print_bytecode(method: pytorch.Code) -> None:
    constants, operators = (
        [output.brief(value) for value in method.constant_table or ()],
        method.operators or (),
    )
    operands = {
        "OP": dict(enumerate(operators)),
        "OPN": dict(enumerate(operators)),
        "LOADC": dict(enumerate(constants)),
    }
    rows = [
        (f"  {at}", op, str(x), str(n), operands.get(op, {}).get(x, ""))
        for at, (op, x, n) in enumerate(method.instructions or ())
    ]
    output.say(f"  bytecode, {output.counted(method.register_size or 0, 'register')}:")
    tables.table(rows, right=(0, 2, 3))
    counts = [f"{name} {count}" for name, count in (method.op_to_num_specified_args or {}).items()]
    for title, values in (
        ("constants", constants),
        ("types", method.type_table),
        ("specified arguments", counts),
    ):
        output.say(f"  {title}: {', '.join(values or ['none'])}")
    output.say("")
