"""Loads a stock transformers model, wires it to the engine, and writes its prompts."""
