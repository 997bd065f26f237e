"""Device memory: allocation, sharing by name map, element types and reduction."""
