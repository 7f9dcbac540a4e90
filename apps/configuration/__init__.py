"""Work that spans the apps: the first start, policy entries and files, readiness, backups and key rotation."""
