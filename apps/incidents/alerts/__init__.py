"""Alert rules, and raising, repeating and clearing alerts."""
