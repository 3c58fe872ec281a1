"""Wrappers for external programs: hipcc, and the two hipify tools that the rules are compared with."""
