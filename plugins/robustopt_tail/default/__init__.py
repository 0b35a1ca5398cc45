"""The default refiner."""
