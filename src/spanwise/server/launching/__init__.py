"""`--models-dir`: finds the models under a folder, and launches each into the memory that the others leave."""
