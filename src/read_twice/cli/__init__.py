"""The `read-twice` command."""
