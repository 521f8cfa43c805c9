"""What forms are written in and kernels are generated from: sizes, indices and expressions."""
