"""Reading conditioning media, and writing results that ordinary players open."""
