# Silent misses of the automatic interval, by problem and dimension.
notebook: ../templates/coverage.ipynb
parameters:
  step: 0.04
  n: [1e4, 1e5]
  methods: auto
  extrapolate: true
  reps: 300
grid:
  dim: [2, 5, 20]
  model: [linear, logistic, td]
plot: {x: dim, y: silent_miss, by: model, panels: n}
