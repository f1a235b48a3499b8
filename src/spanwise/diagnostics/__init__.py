"""Finding out what is wrong: with the machine (`doctor`), or from a log (`logs`)."""
