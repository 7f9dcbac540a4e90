"""Screenshots and PDFs."""
