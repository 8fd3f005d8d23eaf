"""EAGLE heads: their networks, and the folders that hold them."""
