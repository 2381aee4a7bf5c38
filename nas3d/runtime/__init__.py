"""Runs bundles. Imports no torch."""
