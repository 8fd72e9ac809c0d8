"""mergekit's recipes. docs/merging.md describes them."""
