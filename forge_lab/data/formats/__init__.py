"""Readers and writers for files of token ids: one module for each format, and `recognise` to detect which."""
