"""Matrix products, and attention, which is two of them around a softmax."""
