"""`spanwise tune`: time a model's layouts on this machine, remember the fastest, and use it from then on."""
