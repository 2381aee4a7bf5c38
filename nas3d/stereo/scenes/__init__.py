"""Procedural scenes, and the cameras that see them."""
