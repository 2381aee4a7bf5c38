"""Each task's data, loss and figures."""
