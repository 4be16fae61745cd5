"""One module for each broker that StreamFlow is compared with."""
