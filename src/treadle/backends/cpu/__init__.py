"""Implements the CPU backend, on top of the C++ kernels in csrc/."""
