"""The console's pages, with a package for each area."""
