"""What can be said of any tensor: its bits, and whether its elements overlap."""
