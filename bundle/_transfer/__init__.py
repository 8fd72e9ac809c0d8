"""Moves tensor bytes between memory and files, checksummed on the way, for every format."""
