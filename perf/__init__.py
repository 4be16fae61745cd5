"""StreamFlow beside other brokers, on one machine. README.md has the method."""
