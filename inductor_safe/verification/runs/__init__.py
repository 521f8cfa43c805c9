"""Whole programs: starting one, keeping a journal of its compiled calls, and comparing two."""
