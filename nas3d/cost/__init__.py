"""What a subnet costs: MACs, parameters and time."""
