"""Fits the transform codec's basis to a model."""
