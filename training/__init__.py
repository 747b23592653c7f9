"""Fits models to an event log.

Imports run one way: the modules of this directory → `learned` → `estimators` → `replay`.
"""
