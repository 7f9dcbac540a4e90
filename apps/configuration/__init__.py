"""What spans the apps: the first start, and policy as a file."""
