"""The four ways of sharing the generator's work among ranks, applied to it from outside. They combine freely."""
