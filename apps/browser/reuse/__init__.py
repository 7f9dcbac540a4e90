"""What a warm context needs between two jobs: a record of what the first left in it, and its removal."""
