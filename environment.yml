# From the repository root: conda env create -f environment.yml
# The dependencies come from pip, because conda-forge has no Numba build for Python 3.15.
name: hopool
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.15
  - pip
  - pip:
      - .
