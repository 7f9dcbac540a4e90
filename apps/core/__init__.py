"""What every app builds on: errors, states, encryption, the event log, database helpers and storage."""
