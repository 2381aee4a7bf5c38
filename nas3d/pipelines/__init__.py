"""Whole jobs: searching, which ends in a bundle, and evaluating."""
