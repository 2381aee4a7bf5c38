"""Shipped configs, installed as `nas3d.configs`."""
