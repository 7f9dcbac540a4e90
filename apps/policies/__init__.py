"""What may run, where, as what, and who decides."""
