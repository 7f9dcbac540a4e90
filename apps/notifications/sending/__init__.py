"""One attempt to send a delivery over HTTP or SMTP: signatures, links and retry rules."""
