"""Import paths that stored configs and users' files hold, and where their targets are now."""

MOVED = {
    "layerzoo.training.optimization.Cosine": "layerzoo.tasks.Cosine",
}
