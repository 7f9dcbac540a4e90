"""Browser upgrades: comparing a candidate release, running a canary, promoting and rolling back."""
