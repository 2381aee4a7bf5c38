"""The runtimes that run a graph, its timing, and its parity with PyTorch."""
