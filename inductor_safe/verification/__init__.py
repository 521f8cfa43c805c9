"""Judges any backend against eager, and names the lines that differ."""
