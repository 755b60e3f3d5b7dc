"""One reader for each slide format."""
