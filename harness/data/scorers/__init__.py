"""The shipped scorers."""
