"""Critics that rank a frozen model's continuations (Holtzman et al. 2018)."""
