"""What every app stands on: the event log, transitions, errors, encryption and tokens."""
