"""File storage for artifacts, in a folder or an S3 bucket."""
