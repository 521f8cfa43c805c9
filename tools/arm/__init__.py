"""Runs the product on an emulated ARM CPU. Emulation shows bits, and says nothing about speed."""
