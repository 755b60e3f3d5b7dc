"""Statistics on stored scores, with one package for each command."""
