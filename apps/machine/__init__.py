"""What this machine has: CPU, memory, fonts, Chromium builds and the sandbox. No Django or Playwright."""
