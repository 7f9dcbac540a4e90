"""Requesting, approving and lowering limits, and marking those whose evidence is stale."""
