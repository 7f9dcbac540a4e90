"""Parse, apply and export YAML policy files."""
