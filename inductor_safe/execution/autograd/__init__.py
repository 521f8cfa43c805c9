"""Joins compiled programs to autograd."""
