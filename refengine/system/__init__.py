"""What we ask of the operating system: files and signals."""
