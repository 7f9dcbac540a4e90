"""`loadline demo`: a temporary system, a site for its jobs, and a tour that uses the public API."""
