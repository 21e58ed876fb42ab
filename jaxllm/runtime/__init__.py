"""Runs plans on the devices: packing, compiled programs, device state and memory."""
