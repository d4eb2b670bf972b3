"""Many samples: planning them, skipping the finished ones, running the rest and recording them."""
