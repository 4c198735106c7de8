"""Models that are asked but not trained, such as a judge: messages in, a reply out, through an API or locally."""
