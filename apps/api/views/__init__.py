"""The API's endpoints, one module per resource or group of resources."""
