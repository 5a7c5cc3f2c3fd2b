"""The `check`, `eval` and `bench` commands. Each module parses arguments and prints."""
