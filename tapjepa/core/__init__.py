"""What the three stages share. It imports none of them."""
