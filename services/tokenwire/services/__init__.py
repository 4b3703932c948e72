"""The HTTP services, and what they share."""
