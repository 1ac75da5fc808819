"""Checks a PyTorch device against the CPU kernels, for `treadle selftest`."""
