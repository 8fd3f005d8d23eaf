"""The drafters, which guess the next tokens."""
