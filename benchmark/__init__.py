"""Environments with known answers, and the measurements behind the docs."""
