"""Finding loss spikes and losses that are not finite, and acting on them."""
