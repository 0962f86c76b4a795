"""Our data in the shapes that other libraries expect."""
