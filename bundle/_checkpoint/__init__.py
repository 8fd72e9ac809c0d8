"""`open`, `load` and `save`, which pick the format."""
