"""Runs a graph or a function again without leaving a trace."""
