"""The tensor bundle: its index and entries, and how it is read, written and merged."""
