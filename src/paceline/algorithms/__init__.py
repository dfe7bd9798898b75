"""The algorithms, one to a file: its settings, its loss, and how it is put together."""
