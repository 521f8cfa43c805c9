"""Leaves a graph to eager, and says why."""
