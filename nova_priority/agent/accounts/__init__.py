"""Accounts: who used the dedicated CPUs, and what could be sold."""
