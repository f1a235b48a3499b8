"""What models with their own code need: kernel stand-ins, older conventions, and families' prompts."""
