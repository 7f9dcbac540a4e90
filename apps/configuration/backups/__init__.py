"""Write a whole system to one encrypted file, and restore it. docs/backups.md has the format."""
