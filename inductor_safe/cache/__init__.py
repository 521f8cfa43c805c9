"""The folder in which programs, kernels and verdicts are kept between processes."""
