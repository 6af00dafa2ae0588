# One fold of a cross-validation. cross_validate.py trains it once for each data.fold.
model: {_target_: digits.mlp, hidden: 128}
data:
  train: {_target_: digits.unbalanced}
  folds: 5
  fold: 0
plan: {epochs: 10, batch_size: [16, 16, 32, 32, 64]}
loss: {_target_: torch.nn.CrossEntropyLoss}
optimizer: {_target_: torch.optim.AdamW}
scheduler: {_target_: torch.optim.lr_scheduler.OneCycleLR, max_lr: 0.02}
validate: epoch
run: {checkpoint: 1 epoch, device: cpu}
