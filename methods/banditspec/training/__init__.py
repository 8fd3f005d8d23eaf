"""Trains an EAGLE head."""
