"""Discovery of inputs, and the tables that give their patients and clinical values."""
