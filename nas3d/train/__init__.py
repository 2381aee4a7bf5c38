"""The supernet trainer."""
