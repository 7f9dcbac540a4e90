"""Live pages: web re-renders an open page when it may have changed, and pushes the HTML over a WebSocket."""
