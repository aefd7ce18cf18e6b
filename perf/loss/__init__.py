"""The loss that training reaches."""
