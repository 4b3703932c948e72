"""What the trainer and the services both need of a model: its files, and (with torch) its forward pass."""
