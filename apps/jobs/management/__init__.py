"""The commands that pause, resume, drain, retire and retry."""
