"""The tools around generation, a folder each, and the measurements that they share."""
