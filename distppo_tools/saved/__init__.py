"""What reads one run's folder."""
