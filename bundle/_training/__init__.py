"""The checkpoint manager, for one process or many."""
