"""The protocol: signals, destinations, senders and their results."""
