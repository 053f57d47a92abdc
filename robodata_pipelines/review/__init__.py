"""The page on which people watch episodes and decide on them, and its server."""
