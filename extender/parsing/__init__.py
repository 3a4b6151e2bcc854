"""Reading files, JSON fields, quantities and selectors. Nothing here knows a vendor."""
