"""Reads and writes every file of a results folder."""
