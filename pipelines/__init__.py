"""From a user's fields to finished latents: `resolve`, the loop, and the modes and schedules that feed it."""
