"""What every kind of run shares: recipes, the run folder, lifecycle, health and experiments."""
