"""Each Triton kernel beside its PyTorch reference. Triton is imported only when a GPU first needs it."""
