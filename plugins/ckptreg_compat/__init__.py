"""What the source projects' policies and drop-in modules have in common.

Nothing here is public: import from ``ckptreg_swin.compat`` and its siblings. The policies use
only ckptreg's public API. The drop-ins are adapters, and use its private modules too.
"""
