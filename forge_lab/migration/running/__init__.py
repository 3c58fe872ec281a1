"""Build and run a port. Both execute the user's code, so they happen only with `--build` or `--run`."""
