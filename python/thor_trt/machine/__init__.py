"""What the driver and the system say of this machine. Imports no torch."""
