"""LeRobot datasets in and out of a batch: episodes become samples, and finished samples become episodes."""
