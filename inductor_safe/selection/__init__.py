"""Decides for each op of a recorded graph whether a form may stand in for it."""
