"""The default CT search, which chooses among families of networks."""
