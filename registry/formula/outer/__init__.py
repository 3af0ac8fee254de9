"""The outer values that a formula reads: finding them, noticing a change, and copying them."""
