"""A stereo rig: its calibration, its frames, and whether they can be matched."""
