"""Text, tokenizers, token shards, and the examples that are cut from them."""
