"""The HTTP server, with fixed limits on its connections, threads and memory."""
