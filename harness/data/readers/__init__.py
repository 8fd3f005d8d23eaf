"""One reader for each file format. `harness.data.rows` chooses among them."""
