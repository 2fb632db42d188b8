"""What train.py and explain.py need, and no learner does. None of it is a parallel technique."""
