"""Comparing runs over their seeds: groups, tables and figures. Nothing here imports torch."""
