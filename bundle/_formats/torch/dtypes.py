"""How torch's files spell dtypes."""

# torch.save names a storage class for these.
TYPED_STORAGES = {
    "bool": "BoolStorage",
    "uint8": "ByteStorage",
    "int8": "CharStorage",
    "int16": "ShortStorage",
    "int32": "IntStorage",
    "int64": "LongStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
# For the rest, torch.save names the dtype beside an untyped storage, and only TorchScript has a class.
STORAGES = TYPED_STORAGES | {
    "uint16": "UInt16Storage",
    "uint32": "UInt32Storage",
    "uint64": "UInt64Storage",
    "complex32": "ComplexHalfStorage",
    "float8_e5m2": "Float8_e5m2Storage",
    "float8_e4m3fn": "Float8_e4m3fnStorage",
    "float8_e5m2fnuz": "Float8_e5m2fnuzStorage",
    "float8_e4m3fnuz": "Float8_e4m3fnuzStorage",
    "float8_e8m0fnu": "Float8_e8m0fnuStorage",
    "float4_e2m1fn_x2": "Float4_e2m1fn_x2Storage",
}
# What a storage class holds. Quantized tensors are not read, but their storages' sizes are needed.
ELEMENTS = {cls: name for name, cls in STORAGES.items()} | {
    "UntypedStorage": "uint8",
    "QInt8Storage": "qint8",
    "QUInt8Storage": "quint8",
    "QInt32Storage": "qint32",
    "QUInt4x2Storage": "quint8",
    "QUInt2x4Storage": "quint8",
}
DTYPE_NAMES = {*STORAGES, "qint8", "quint8", "qint32", "quint4x2", "quint2x4"}
