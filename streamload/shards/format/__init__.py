"""What is stored. Every later release must open it, so fields keep their order."""
