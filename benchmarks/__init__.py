"""Side-by-side measurements behind every ratio in the docs. Each module has `run(data) -> Iterator[Comparison]`."""
