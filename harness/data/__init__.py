"""Data sets and their scorers."""
