"""Trains a predictor of later layers' experts."""
