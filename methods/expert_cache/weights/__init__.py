"""Loads a model with its experts left in the slow tier."""
