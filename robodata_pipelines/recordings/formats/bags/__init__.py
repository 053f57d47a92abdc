"""MCAP, rosbag2 and ROS 1 bags: messages on topics, read with no ROS installed."""
