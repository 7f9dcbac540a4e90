"""The measurements of the `console` benchmark: open live pages, and page load times."""
