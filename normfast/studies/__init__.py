"""How decoding methods compare with human text (Holtzman et al. 2020)."""
