"""A bundle on disk: its manifest, recipe, measured errors and calibration."""
