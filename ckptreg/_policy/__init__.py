"""Decisions: what plugins see and what they may say. Nothing here does I/O."""
