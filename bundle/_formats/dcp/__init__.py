"""The folders that torch.distributed.checkpoint writes with its own storage. They are only read.

`.metadata` is a pickle that says, for each shard of a tensor and each other value, where it lies in the
`*.distcp` files. Each lies there as a whole torch.save archive.
"""
