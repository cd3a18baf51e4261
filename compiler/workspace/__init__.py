"""What a compile needs around it: the artifact's folder, its stages, and the external tools."""
