"""The commands: each reads its options, calls the modules beside this package, and prints."""
