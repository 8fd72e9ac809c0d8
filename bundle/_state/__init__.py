"""Nested state: its tree, its stored record, and the way from and to live objects."""
