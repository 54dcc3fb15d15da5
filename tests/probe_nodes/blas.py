"""Lends torch's BLAS to MLX, whose Linux wheel bundles a much slower one. Import this before MLX."""

import ctypes
from pathlib import Path

import torch

for library in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.so"):
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
