"""Launchers for the C++ kernels in csrc/."""
