"""From the arrays of episodes and the settings to features."""
