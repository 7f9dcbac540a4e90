"""For each kind of policy: the entry that files and the API share, and the rules for saving it."""
