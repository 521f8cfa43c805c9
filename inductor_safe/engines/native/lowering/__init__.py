"""From a graph of ATen ops to steps: fused kernels, and ATen calls with their reasons."""
