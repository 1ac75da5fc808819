"""The CPU backend: binds the kernels in csrc/."""
