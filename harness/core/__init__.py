"""The types and helpers that every other folder shares."""
