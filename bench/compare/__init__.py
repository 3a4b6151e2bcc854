"""Many replays side by side, and the report on them."""
