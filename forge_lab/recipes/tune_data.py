from forge_lab.recipes.tune import load_data  # noqa: F401
