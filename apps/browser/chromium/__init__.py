"""The browser's process and Playwright's driver: launch, memory limits and crash detection."""
