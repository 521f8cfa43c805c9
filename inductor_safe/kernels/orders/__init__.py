"""The orders in which a library may add the terms of a sum, and how to tell which it takes."""
