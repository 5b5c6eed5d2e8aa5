"""One model on several devices: split by tensor on one machine, or by layer across machines."""
