"""All that is particular to a CPU."""
