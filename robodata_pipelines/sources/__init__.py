"""Where episodes come from: raw recordings, and LeRobot datasets."""
