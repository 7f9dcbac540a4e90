"""The CDP relay, through which a client such as Playwright sees and controls only its own context."""
