"""What lending gains and costs over a period, for a host or a cloud."""
