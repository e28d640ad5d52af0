"""Which number format each layer gets, and bringing its weights into it."""
