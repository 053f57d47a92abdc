"""What the tests share: generated recordings, independent readers, lerobot, and real servers."""
