"""CT: a 3D classifier from scans and labels."""
