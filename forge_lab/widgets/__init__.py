"""What the notebooks show. Text from users and models is always escaped."""
