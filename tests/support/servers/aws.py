"""Dummy AWS credentials for the tests' S3 server."""

import os

KEY, SECRET = "dummy-key-id", "dummy-secret-value"
# With these, boto3 looks for credentials neither in the developer's files nor at a cloud's metadata address.
AWS_ENV = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "127.0.0.1",
}
