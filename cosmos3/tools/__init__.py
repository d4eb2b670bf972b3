"""The tools around generation, and the measurements that they share."""
