"""The scripts and libraries that the `speed` benchmark compares Loadline with."""
