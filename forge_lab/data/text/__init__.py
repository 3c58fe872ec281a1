"""Readers for text and record files. `Corpus` is the entry point that every command and notebook uses."""
