"""The kernel decorator, and indexes that exist only for speed."""
