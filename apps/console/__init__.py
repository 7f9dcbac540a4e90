"""The admin pages and their live updates. They hold no rule."""
