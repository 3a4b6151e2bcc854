"""What a running extender shows of itself: metrics, recent decisions and the page."""
