"""What tritongen stores, as versioned JSON. Fields may be added; none is renamed or removed."""
