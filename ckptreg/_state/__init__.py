"""Live objects: taking their state, and giving it back whole or not at all."""
