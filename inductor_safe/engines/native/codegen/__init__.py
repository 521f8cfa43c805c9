"""From a plan to code that runs: C++ kernels, their build, and the Python that calls them."""
