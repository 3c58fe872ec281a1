"""The rules for CUDA C++: names, warps, PTX, the helpers that stand in for what HIP lacks, and the hazards."""
