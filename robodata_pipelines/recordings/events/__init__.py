"""What happens in a long recording: where its episodes are, what each is told to do, and how it ends."""
