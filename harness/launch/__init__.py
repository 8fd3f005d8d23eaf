"""Runs planned points: on warm workers here, or through another Hydra launcher."""
