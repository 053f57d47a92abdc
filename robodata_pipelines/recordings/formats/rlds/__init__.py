"""RLDS, as tensorflow-datasets writes it: shards of records, each of which is one episode."""
