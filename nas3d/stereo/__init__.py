"""Stereo: disparity and depth from two views."""
