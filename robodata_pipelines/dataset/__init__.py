"""The LeRobot v3.0 side: metadata, tables, video and statistics. Nothing here knows raw recordings."""
