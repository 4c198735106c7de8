steps: 30
