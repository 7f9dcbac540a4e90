"""The web console: Django admin pages and their live updates. Business rules stay in the other apps."""
