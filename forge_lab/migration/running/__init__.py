"""Steps that execute code from the input, and so happen only on request: building and running the port."""
