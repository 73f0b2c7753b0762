"""How many dedicated CPUs will be idle, judged from their past use."""
