"""Records routing traces, and replays them without the model."""
