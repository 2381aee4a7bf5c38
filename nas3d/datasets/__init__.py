"""Layouts of real data, and procedural data."""
