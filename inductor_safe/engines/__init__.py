"""The compilers of recorded graphs. `interface.py` says what one is."""
