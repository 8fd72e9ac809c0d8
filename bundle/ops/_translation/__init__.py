"""Moves weights between frameworks by a file of rules."""
