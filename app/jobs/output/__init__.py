"""Result files, and resuming them."""
