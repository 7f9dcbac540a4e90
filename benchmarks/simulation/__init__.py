"""The fleet with simulated browsers that the `growth` benchmarks measure."""
