"""Changes to the episodes that an input offers. Each takes an offer and returns another."""
