"""Regenerate bundle/_protos from protos/. With --check, fail if it is out of date.

protoc's own Python output refuses any runtime older than the compiler, and registers itself in the
default pool. These modules hold only the compiled descriptor and load it into a private pool.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

ROOT = Path(__file__).resolve().parent.parent
BANNER = "# Generated from protos/{} by tools/generate_protos.py. Do not edit.\n"
SCALARS = {
    Field.TYPE_BOOL: "bool",
    Field.TYPE_BYTES: "bytes",
    Field.TYPE_DOUBLE: "float",
    Field.TYPE_FIXED32: "int",
    Field.TYPE_FLOAT: "float",
    Field.TYPE_INT32: "int",
    Field.TYPE_INT64: "int",
    Field.TYPE_STRING: "str",
    Field.TYPE_UINT32: "int",
}


def compile_schema(schema: Path) -> FileDescriptorProto:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "descriptors")
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{schema.parent}", f"-o{output}", schema.name]
        subprocess.run(protoc, check=True)
        return FileDescriptorSet.FromString(output.read_bytes()).file[0]


def module(file: FileDescriptorProto) -> str:
    lines = [
        "from google.protobuf.descriptor_pool import DescriptorPool",
        "from google.protobuf.message_factory import GetMessageClass",
        "",
        f"_messages = DescriptorPool().AddSerializedFile({file.SerializeToString()!r}).message_types_by_name",
        "",
        *(f'{message.name} = GetMessageClass(_messages["{message.name}"])' for message in file.message_type),
    ]
    return "\n".join(lines) + "\n"


def stub(file: FileDescriptorProto) -> str:
    lines = [
        "from collections.abc import Iterable",
        "",
        "from google.protobuf.internal import containers",
        "from google.protobuf.message import Message",
    ]
    for message in file.message_type:
        lines += ["", f"class {message.name}(Message):"]
        parameters = []
        for field in message.field:
            held = given = SCALARS.get(field.type) or field.type_name.rpartition(".")[2]
            if field.label == Field.LABEL_REPEATED:
                container = "Scalar" if field.type in SCALARS else "Composite"
                held, given = f"containers.Repeated{container}FieldContainer[{held}]", f"Iterable[{given}]"
            lines.append(f"    {field.name}: {held}")
            parameters.append(f"{field.name}: {given} | None = ...")
        lines.append(f"    def __init__(self, *, {', '.join(parameters)}) -> None: ...")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    for schema in sorted((ROOT / "protos").glob("*.proto")):
        file = compile_schema(schema)
        for suffix, text in ((".py", module(file)), (".pyi", stub(file))):
            target = ROOT / "bundle" / "_protos" / f"{schema.stem}_pb{suffix}"
            content = BANNER.format(schema.name) + text
            if not check:
                target.write_text(content)
            elif not target.exists() or target.read_text() != content:
                sys.exit(f"{target.relative_to(ROOT)} is out of date: run tools/generate_protos.py")


if __name__ == "__main__":
    main()
