"""For the robot and the trainer: the two recorders, the replay buffer and its sampler."""
