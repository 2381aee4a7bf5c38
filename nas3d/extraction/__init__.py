"""From a trained supernet and a budget to a bundle."""
