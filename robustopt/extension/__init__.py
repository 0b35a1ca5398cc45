"""What plugins build on: hooks, their discovery and checked settings."""
