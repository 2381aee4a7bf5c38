"""Real stereo pairs on disk."""
