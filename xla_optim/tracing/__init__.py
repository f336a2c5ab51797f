"""From a rule and a parameter group's options to a program that any back end can run."""
