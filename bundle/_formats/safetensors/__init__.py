"""The safetensors format, and Hugging Face's sharded form of it.

    u64 header size | JSON: key -> dtype, shape, data_offsets; "__metadata__" -> strings | tensors

A sharded checkpoint adds NAME.safetensors.index.json, whose "weight_map" gives each key's file.
There are no checksums.
"""
