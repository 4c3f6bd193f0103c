"""What a person looks at: the player, the terminal dashboard, and the server that shows it in a browser."""
