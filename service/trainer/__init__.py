"""Keeps the model `auto` trained. Each run is a child process, the only one that imports training code."""
