"""The raw side: file formats, the layouts of episodes in them, and the mapping of arrays to features."""
