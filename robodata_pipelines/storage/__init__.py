"""Where bytes live: local and fsspec locations, locks, and published versions. Nothing here knows a format."""
