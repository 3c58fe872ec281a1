"""Ask a language model to fix what the rules could not, and check its patches."""
