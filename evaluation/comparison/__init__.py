"""Compares models on held-out users, with bootstrap confidence intervals."""
