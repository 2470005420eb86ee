"""The calls that users make. They join policy, state and storage, on one rank or many."""
