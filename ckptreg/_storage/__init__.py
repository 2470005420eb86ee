"""Where bytes are kept: disks, object stores and downloads. Nothing here knows a policy."""
