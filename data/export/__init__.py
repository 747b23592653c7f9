"""The format that `explorank export` writes. `docs/import-export.md` describes its files."""
