"""The release gate, canaries, promotion and rollback."""
