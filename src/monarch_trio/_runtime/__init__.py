"""One runtime for controller and proc alike: routing, actors, ports and ownership."""
