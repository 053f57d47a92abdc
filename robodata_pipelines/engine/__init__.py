"""The one loop that every output goes through: reuse, order, make, pack, publish."""
