"""The benchmarks, and the self-check that shares their kernels."""
