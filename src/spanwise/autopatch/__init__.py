"""`spanwise run` and `spanwise.protect`: Spanwise under programs that were written without it."""
