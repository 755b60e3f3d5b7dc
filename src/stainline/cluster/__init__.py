"""Running a batch on a Ray cluster."""
