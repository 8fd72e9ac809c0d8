# Generated from protos/checkpoint.proto by tools/generate_protos.py. Do not edit.
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

_messages = DescriptorPool().AddSerializedFile(b'\n\x10checkpoint.proto\x12\x0ctensorbundle"\x83\x02\n\x0fCheckpointState\x122\n\x15model_checkpoint_path\x18\x01 \x01(\tR\x13modelCheckpointPath\x12;\n\x1aall_model_checkpoint_paths\x18\x02 \x03(\tR\x17allModelCheckpointPaths\x12E\n\x1fall_model_checkpoint_timestamps\x18\x03 \x03(\x01R\x1callModelCheckpointTimestamps\x128\n\x18last_preserved_timestamp\x18\x04 \x01(\x01R\x16lastPreservedTimestamp"?\n\x05Child\x12\x17\n\x07node_id\x18\x01 \x01(\x05R\x06nodeId\x12\x1d\n\nlocal_name\x18\x02 \x01(\tR\tlocalName"c\n\tAttribute\x12\x12\n\x04name\x18\x01 \x01(\tR\x04name\x12\x1b\n\tfull_name\x18\x02 \x01(\tR\x08fullName\x12%\n\x0echeckpoint_key\x18\x03 \x01(\tR\rcheckpointKey"\x91\x01\n\x04Slot\x129\n\x19original_variable_node_id\x18\x01 \x01(\x05R\x16originalVariableNodeId\x12\x1b\n\tslot_name\x18\x02 \x01(\tR\x08slotName\x121\n\x15slot_variable_node_id\x18\x03 \x01(\x05R\x12slotVariableNodeId"\x1c\n\x04Flag\x12\x14\n\x05value\x18\x01 \x01(\x08R\x05value"\xb8\x02\n\x04Node\x12/\n\x08children\x18\x01 \x03(\x0b2\x13.tensorbundle.ChildR\x08children\x127\n\nattributes\x18\x02 \x03(\x0b2\x17.tensorbundle.AttributeR\nattributes\x129\n\x0eslot_variables\x18\x03 \x03(\x0b2\x12.tensorbundle.SlotR\rslotVariables\x12.\n\x10registered_saver\x18\x04 \x01(\x0cH\x00R\x0fregisteredSaver\x88\x01\x01\x12F\n\x15has_checkpoint_values\x18\x05 \x01(\x0b2\x12.tensorbundle.FlagR\x13hasCheckpointValuesB\x13\n\x11_registered_saver"7\n\x0bObjectGraph\x12(\n\x05nodes\x18\x01 \x03(\x0b2\x12.tensorbundle.NodeR\x05nodesb\x06proto3').message_types_by_name

CheckpointState = GetMessageClass(_messages["CheckpointState"])
Child = GetMessageClass(_messages["Child"])
Attribute = GetMessageClass(_messages["Attribute"])
Slot = GetMessageClass(_messages["Slot"])
Flag = GetMessageClass(_messages["Flag"])
Node = GetMessageClass(_messages["Node"])
ObjectGraph = GetMessageClass(_messages["ObjectGraph"])
