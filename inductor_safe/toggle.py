"""The INDUCTOR_SAFE switch."""


def autoload() -> None:
    """Called by torch at the end of `import torch`."""
