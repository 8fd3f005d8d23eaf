"""Searches a sweep's settings for the best one within limits on quality and time."""
