"""Messages in, tokens out. An `EngineClient` sends requests to a `Worker` process, whose `Scheduler` runs the model."""
