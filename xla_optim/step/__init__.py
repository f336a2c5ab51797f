"""Plans steps and runs them, on any back end."""
