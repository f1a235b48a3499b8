"""`spanwise batch`: rows in, results out, and a rerun that goes on where it stopped."""
