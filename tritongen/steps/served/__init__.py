"""Files that are copied into a step's folder. They keep to Python 3.8, and import nothing of tritongen's."""
