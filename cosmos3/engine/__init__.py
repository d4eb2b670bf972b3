"""Many requests on one model: a step scheduler, a paged K/V cache, and the reasoner as a language model."""
