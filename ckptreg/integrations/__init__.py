"""Thin adapters from other trainers to the core."""
