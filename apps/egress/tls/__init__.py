"""TLS for routes with their own certificate authorities, and for identities with client certificates."""
