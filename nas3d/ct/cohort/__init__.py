"""From scans and labels to checked, split and cached cohorts."""
