"""What a run observed. It is the only thing that passes from measuring to judging."""
