"""Zips and pickles as torch uses them, read without running anything, for every format made of them."""
