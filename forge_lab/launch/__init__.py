"""Starting work in other processes."""
