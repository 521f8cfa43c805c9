"""The `inductor-safe` command."""

from inductor_safe.cli.commands import main

__all__ = ["main"]
