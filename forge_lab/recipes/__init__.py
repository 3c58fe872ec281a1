"""The jobs. Each turns its settings into data, a model and an objective, for notebooks and the command line."""
