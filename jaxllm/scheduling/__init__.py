"""Decides what runs in each step. Plain Python: nothing here touches a device."""
