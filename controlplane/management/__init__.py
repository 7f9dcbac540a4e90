"""The commands that span several apps, and the code that `backup` and `restore` share."""
