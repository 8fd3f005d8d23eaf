"""What planning can learn from a model's small files, with neither torch nor transformers."""
