"""Plans that evict or move tenants. Each is worked out on a Trial."""
