"""Bulk import, export and restore, which work directly on the store."""
