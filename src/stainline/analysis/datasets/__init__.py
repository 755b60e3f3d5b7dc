"""Score tables, joined with labels, as one sample of patients."""
