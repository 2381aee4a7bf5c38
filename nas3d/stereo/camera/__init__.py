"""A user's rig: its calibration, its frames, and their faults."""
