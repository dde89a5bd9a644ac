"""Calls into the C++ kernels of `csrc/cpu/`. Arguments arrive checked and contiguous."""
