"""The text, tables and plots that the analysis commands have in common."""
