"""All that is particular to an NVIDIA GPU."""
