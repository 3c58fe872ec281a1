"""One file a job. Each turns settings into the pieces that do the work, for notebooks and flags alike."""
