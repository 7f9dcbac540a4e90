"""What a job asks of a browser, and what an attempt returns. No Django or Playwright."""
