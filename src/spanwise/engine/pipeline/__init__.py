"""One model in several processes. Rank 0 is home: it runs the model's code, and sends the later blocks' calls on."""
