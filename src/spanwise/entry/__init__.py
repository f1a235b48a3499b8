"""Entry points other than the command line. Like it, they may know of the simulator."""
