"""What tritongen stores, as versioned JSON. `older.py` upgrades what earlier versions stored."""
