"""Starting notebooks and trainers in other processes."""
