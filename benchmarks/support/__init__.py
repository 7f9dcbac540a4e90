"""What the benchmarks share: an HTTP client, load generation, test pages and resource usage."""
