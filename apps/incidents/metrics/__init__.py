"""Collecting counters, gauges and histograms, and storing them as readings."""
