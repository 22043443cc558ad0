"""Plans a sweep, streams its episodes, and stores what they answer."""
