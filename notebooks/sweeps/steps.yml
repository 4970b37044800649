# How coverage of the last logistic coefficient depends on the step, with and without extrapolation.
notebook: ../templates/coverage.ipynb
parameters:
  model: logistic
  n: 4e4
  reps: 300
grid:
  step: [0.025, 0.05, 0.1, 0.2]
  extrapolate: [false, true]
plot: {x: step, y: coverage, by: method, panels: extrapolate}
