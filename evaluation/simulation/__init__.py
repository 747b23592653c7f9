"""Simulators whose users follow a known model: a food-delivery log, a bandit, and parameter recovery."""
