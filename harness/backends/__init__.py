"""Requests in, timed completions out."""
