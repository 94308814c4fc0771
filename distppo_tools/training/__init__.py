"""What runs beside training: the callbacks behind a script's flags, and forms of environments."""
