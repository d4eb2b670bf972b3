"""The one request schema, its defaults, and the files that carry it."""
