"""What snugfit tells people. Each report is plain JSON data first, and text or a page from that."""
