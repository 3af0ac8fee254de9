"""Arrays as users bring them."""
