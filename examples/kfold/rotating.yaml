# One model that moves through the folds, with the rare classes drawn as often as the others.
extends: folds.yaml
data: {fold: null, epochs_per_fold: 2}
plan:
  epochs: null  # one round of the folds
  batch_size: [16, 16, 32, 32, 64]
  sampler: {_target_: paceline.Weighted, weights: balanced}
metrics: null
validate:
  val: epoch
  quick: {every: 5 steps, batch_size: 32, max_steps_per_epoch: 1}
