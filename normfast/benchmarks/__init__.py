"""normfast beside its peers, on this machine and a real model."""
