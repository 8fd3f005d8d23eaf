"""One point's samples to records."""
