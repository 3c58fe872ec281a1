"""Training examples for instructions, diffusion and data mixes. `data.windows` makes those of plain text."""
