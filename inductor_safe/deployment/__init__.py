"""Packages for AOTInductor."""
