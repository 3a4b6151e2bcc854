"""Plans that move tenants to gather scattered room. Each move has a place to go when its turn comes."""
