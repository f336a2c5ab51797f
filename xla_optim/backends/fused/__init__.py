"""Kernels that walk raw memory once: ATen's, and generated C++ and Triton."""
