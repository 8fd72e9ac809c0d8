# Generated from protos/bundle.proto by tools/generate_protos.py. Do not edit.
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

_messages = DescriptorPool().AddSerializedFile(b'\n\x0cbundle.proto\x12\x0ctensorbundle"m\n\x07Version\x12\x1a\n\x08producer\x18\x01 \x01(\x05R\x08producer\x12!\n\x0cmin_consumer\x18\x02 \x01(\x05R\x0bminConsumer\x12#\n\rbad_consumers\x18\x03 \x03(\x05R\x0cbadConsumers"\x96\x01\n\x06Header\x12\x1d\n\nnum_shards\x18\x01 \x01(\x05R\tnumShards\x12\x1e\n\nendianness\x18\x02 \x01(\x05R\nendianness\x12/\n\x07version\x18\x03 \x01(\x0b2\x15.tensorbundle.VersionR\x07version\x12\x1c\n\tstep_note\x18\xe8\x07 \x01(\x0cR\x08stepNote"\x1f\n\tDimension\x12\x12\n\x04size\x18\x01 \x01(\x03R\x04size"U\n\x05Shape\x12)\n\x03dim\x18\x02 \x03(\x0b2\x17.tensorbundle.DimensionR\x03dim\x12!\n\x0cunknown_rank\x18\x03 \x01(\x08R\x0bunknownRank"F\n\x06Extent\x12\x14\n\x05start\x18\x01 \x01(\x03R\x05start\x12\x1b\n\x06length\x18\x02 \x01(\x03H\x00R\x06length\x88\x01\x01B\t\n\x07_length"5\n\x05Slice\x12,\n\x06extent\x18\x01 \x03(\x0b2\x14.tensorbundle.ExtentR\x06extent"\xe3\x01\n\x05Entry\x12\x14\n\x05dtype\x18\x01 \x01(\x05R\x05dtype\x12\x19\n\x05shape\x18\x02 \x01(\x0cH\x00R\x05shape\x88\x01\x01\x12\x19\n\x08shard_id\x18\x03 \x01(\x05R\x07shardId\x12\x16\n\x06offset\x18\x04 \x01(\x03R\x06offset\x12\x12\n\x04size\x18\x05 \x01(\x03R\x04size\x12\x16\n\x06crc32c\x18\x06 \x01(\x07R\x06crc32c\x12\x16\n\x06slices\x18\x07 \x03(\x0cR\x06slices\x12(\n\x0fblock_checksums\x18\xe8\x07 \x01(\x0cR\x0eblockChecksumsB\x08\n\x06_shape"b\n\x08V1Tensor\x12\x12\n\x04name\x18\x01 \x01(\x0cR\x04name\x12\x14\n\x05shape\x18\x02 \x01(\x0cR\x05shape\x12\x14\n\x05dtype\x18\x03 \x01(\x05R\x05dtype\x12\x16\n\x06slices\x18\x04 \x03(\x0cR\x06slices"m\n\x08V1Header\x120\n\x07tensors\x18\x01 \x03(\x0b2\x16.tensorbundle.V1TensorR\x07tensors\x12/\n\x07version\x18\x02 \x01(\x0b2\x15.tensorbundle.VersionR\x07version"\x89\x02\n\x08V1Values\x12\x16\n\x06floats\x18\x05 \x03(\x02R\x06floats\x12\x18\n\x07doubles\x18\x06 \x03(\x01R\x07doubles\x12\x12\n\x04ints\x18\x07 \x03(\x05R\x04ints\x12\x18\n\x07strings\x18\x08 \x03(\x0cR\x07strings\x12\'\n\x0fcomplex64_parts\x18\t \x03(\x02R\x0ecomplex64Parts\x12\x16\n\x06int64s\x18\n \x03(\x03R\x06int64s\x12\x14\n\x05bools\x18\x0b \x03(\x08R\x05bools\x12)\n\x10complex128_parts\x18\x0c \x03(\x01R\x0fcomplex128Parts\x12\x1b\n\thalf_bits\x18\r \x03(\x05R\x08halfBits"9\n\x07V1Piece\x12.\n\x06values\x18\x03 \x01(\x0b2\x16.tensorbundle.V1ValuesR\x06values"g\n\x08V1Record\x12.\n\x06header\x18\x01 \x01(\x0b2\x16.tensorbundle.V1HeaderR\x06header\x12+\n\x05piece\x18\x02 \x01(\x0b2\x15.tensorbundle.V1PieceR\x05pieceb\x06proto3').message_types_by_name

Version = GetMessageClass(_messages["Version"])
Header = GetMessageClass(_messages["Header"])
Dimension = GetMessageClass(_messages["Dimension"])
Shape = GetMessageClass(_messages["Shape"])
Extent = GetMessageClass(_messages["Extent"])
Slice = GetMessageClass(_messages["Slice"])
Entry = GetMessageClass(_messages["Entry"])
V1Tensor = GetMessageClass(_messages["V1Tensor"])
V1Header = GetMessageClass(_messages["V1Header"])
V1Values = GetMessageClass(_messages["V1Values"])
V1Piece = GetMessageClass(_messages["V1Piece"])
V1Record = GetMessageClass(_messages["V1Record"])
