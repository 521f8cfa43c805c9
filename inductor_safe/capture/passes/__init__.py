"""Changes to a recording that keep its results: fewer writes, less saved, forward and backward."""
