"""Bytes to data and back. Parsing runs no code from a file, and needs neither torch nor numpy.

Only ``tensors``, ``encoding`` and ``readable`` import torch.
"""
