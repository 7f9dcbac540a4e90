"""The commands `measure`, `measurement` and `limit`."""
