"""The one loop, and the building of the engines that it drives."""
