"""Writing shards: tokenising documents on all cores, and the files and folder that receive the ids."""
