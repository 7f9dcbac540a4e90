"""The `corpus` benchmark: pages on real libraries, and a check that their captures show the finished page."""
