"""Holds `training`, the public import path of the interface for custom models."""
