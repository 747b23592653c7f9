"""The `explorank` command."""
