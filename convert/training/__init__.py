"""What the trainers of drafters share: the data, the frozen model and the resumable loop."""
