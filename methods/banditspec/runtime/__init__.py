"""Plays the rounds and reports them."""
