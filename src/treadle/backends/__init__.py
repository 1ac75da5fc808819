"""Runs models on hardware, behind interfaces that are the same for every device.

- `weights.py`: how a model declares its weights, and where a new weight format plugs in.
- `ops.py`: the operations that models are written in.
- `base.py`: what the engine asks of a backend.
- `cpu/` implements these with Treadle's C++ kernels, and `torch/` with PyTorch.
"""
