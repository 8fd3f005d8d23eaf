"""The one adapter to Hydra. No other folder imports it."""
