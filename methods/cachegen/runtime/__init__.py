"""Streams a context over a link while a request waits."""
