"""What an optimized model needs on every call: conversions, guards and the weight cache."""
