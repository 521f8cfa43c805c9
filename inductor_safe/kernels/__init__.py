"""Tuned kernels: matrix products, convolutions and attention, for both engines and for packages.

A family (`family`) says which calls it takes and how eager's order is probed. A microkernel
(`registry`) is one record and one header. `tuning/` picks the fastest for a range of sizes and
confirms each size, and a site (`sites`) is what a wrapper calls.
"""
