"""What users ask for: convert, stats, crop, inspect, verify, pin and pull, and the builder that they share."""
