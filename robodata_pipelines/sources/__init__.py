"""Where episodes come from: raw recordings, LeRobot datasets, and several of those."""
