"""A Django site that logs in with a password and django-otp, takes a CSV file, and shows it as a report."""

USERNAME, PASSWORD = "nightly", "a password for the night"
SEED = "KRUGKIDTMVSWIIDPMYQHI2DFEBZWS5DF"
