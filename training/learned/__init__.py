"""Fits the model `learned` to an event log, and replays it."""
