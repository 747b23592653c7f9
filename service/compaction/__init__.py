"""Removes the item and model versions that nothing refers to. `docs/storage.md` explains why that is safe."""
