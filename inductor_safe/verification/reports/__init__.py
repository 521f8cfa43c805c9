"""What a check found, as text, as JSON and as a script."""
