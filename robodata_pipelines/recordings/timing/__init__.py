"""Pairs streams that have clocks of their own by time, for every container alike."""
