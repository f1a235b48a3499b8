"""Where Spanwise starts in processes other than the command line's."""
