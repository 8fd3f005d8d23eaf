"""The size of a KV page, for planning, which cannot import the engine."""

PAGE = 32  # entries of one head in a page
