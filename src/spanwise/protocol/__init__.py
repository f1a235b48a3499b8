"""OpenAI's request formats, which the server and `spanwise batch` share."""
