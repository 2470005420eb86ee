"""What the source projects' policies and drop-in modules have in common.

Nothing here is public: import from ``ckptreg_swin.compat`` and its siblings. Like them, this
package uses only ckptreg's public API.
"""
