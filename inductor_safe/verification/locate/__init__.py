"""Narrows a difference down to the ops that cause it."""
