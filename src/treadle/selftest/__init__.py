"""Checks a device against the CPU kernels: `treadle selftest`."""
