"""Errors, files, tables, threads and processes: the base of every other package."""
