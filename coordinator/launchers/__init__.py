"""Workers on demand: the file that describes them, when to start and stop them, and how."""
