"""Trial jobs, which Loadline runs itself, and the host reservations that they run under."""
