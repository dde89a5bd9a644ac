"""Triton kernels. Arguments arrive checked and contiguous.

Every grid has one axis, the only one that may pass 65,535, and every row offset is 64-bit. Tile
sizes come from fixed tables, not from autotuning, so each one is compiled and checked in the tests.
"""
