"""What takes a run's steps: the plain engine on one process, or DeepSpeed's."""
