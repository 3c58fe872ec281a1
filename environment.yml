# From the checkout:  conda env create -f environment.yml  (or mamba, micromamba)
#
# Conda supplies only Python and pip. Its peft and bitsandbytes would bring conda's own torch, which has no
# ROCm build. As written, this file is for Linux with an NVIDIA GPU or none. For an AMD GPU, see the end.
name: forge-lab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - jupyterlab
      - ipywidgets
      - matplotlib
      - papermill
      - transformers
      - peft
      - datasets
      - bitsandbytes; sys_platform == "linux"
      - --editable .
      # For ROCm, replace the two lines at the end with these two. ROCm's torch brings its own Triton, and
      # installing `triton` beside that breaks both.
      #   - --extra-index-url https://download.pytorch.org/whl/rocm7.2
      #   - torch==2.13.0+rocm7.2
      - torch==2.13.0
      - triton; sys_platform == "linux"
