"""Compares values, and says how two differ."""
