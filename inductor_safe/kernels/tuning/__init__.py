"""Finds the fastest microkernel for a range of sizes, and decides when that is worth its time."""
