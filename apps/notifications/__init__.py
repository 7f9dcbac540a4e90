"""Subscriptions to events, and their delivery by webhook, Slack or e-mail."""
