"""What the user asked for, and what is known about the run."""
