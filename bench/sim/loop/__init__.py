"""The event loop of the replays in which time passes, with its queue and its moves."""
