# For those who prefer conda to make's .venv. From this folder, with conda, mamba or micromamba:
#   conda env create -f environment.yml
# Activate it, and run python train.py. The libraries come through pip, at the tested versions.
name: trainkeel
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .
      - torch
