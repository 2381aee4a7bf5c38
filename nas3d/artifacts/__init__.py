"""What users store: configs, runs, profiles and bundles. Imports no torch."""
