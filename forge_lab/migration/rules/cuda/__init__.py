"""The rules for CUDA C++. `port.py` applies them in order, and `helpers/` holds the C++ that they insert."""
