"""The production readiness checklist. docs/readiness.md describes its items."""
