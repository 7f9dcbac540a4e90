"""Pages for subscriptions and deliveries."""
