"""Opening, containing, recovering from and closing incidents."""
