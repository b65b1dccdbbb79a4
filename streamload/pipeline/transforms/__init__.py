"""The built-in transforms, and how a worker runs those and the user's own."""
